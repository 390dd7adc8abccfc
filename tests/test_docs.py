"""The docs' examples run, and their formulas and excerpts are current."""

import re
import shlex

import pytest
import torch

from ranger_compiled import Ranger
from ranger_compiled.explain import cli, formulas
from ranger_compiled.ir import spec
from tests.training import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (.*) -->\n)?```(\w+) ?(.*)\n((?s:.*?))^```$", re.MULTILINE)


def blocks(page, language):
    found = BLOCK.findall(page.read_text("utf-8"))
    return [(note, words, code) for note, kind, words, code in found if kind == language]


WITH_EXAMPLES = [x for x in PAGES if blocks(x, "python") and x.name != "frameworks.md"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda x: x.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for note, _, code in blocks(page, "python"):
        if note == "given a model":
            names["model"] = torch.nn.Linear(2, 2)
        if note == "needs a GPU" and not torch.cuda.is_available():
            pytest.skip(note)
        exec(compile(code, str(page), "exec"), names)


@pytest.mark.cuda
def test_the_gpu_example_runs(tmp_path, monkeypatch):
    test_examples_run(ROOT / "docs/gpu.md", tmp_path, monkeypatch)


def test_the_readme_shows_what_explain_prints():
    names = {"model": torch.nn.Linear(2, 2)}
    for _, _, code in blocks(ROOT / "README.md", "python"):
        exec(code, names)
    ((_, _, shown),) = blocks(ROOT / "README.md", "text")
    assert shown == f"{names['report']}\n"


def test_the_rules_that_are_taught_do_what_the_page_says(compile):
    names = {}
    for _, _, code in blocks(ROOT / "docs/rules.md", "python"):
        exec(code, names)
    start, first, second = torch.randn(3, 4, 6, dtype=torch.float64)

    def run(name):
        """Take two SGD steps, of which only the second moves. Return the move and the state."""
        param = start.clone()
        options = {"betas": (0.5, 0.999), "degenerated_to_sgd": True, "use_gc": False}
        optimizer = Ranger([param], rule=names[name], compile=compile, **options)
        for lr, grad in (0, first), (0.75, second):  # that undoes the bias correction
            param.grad, optimizer.param_groups[0]["lr"] = grad, lr
            optimizer.step()
        return start - param, optimizer.state[param]

    def clip(grad):
        lengths = start.norm(dim=1, keepdim=True) / grad.norm(dim=1, keepdim=True)
        return grad * (0.01 * lengths).clamp(max=1)

    m = first / 4 + second / 2
    belief = 0.999e-3 * (first / 2) ** 2 + 1e-3 * (second - m) ** 2
    mask = (m * second > 0).double()
    assert not mask.all()
    torch.testing.assert_close(run("adabelief")[1]["exp_avg_sq"], belief)
    torch.testing.assert_close(run("cautious")[0], m * mask)
    torch.testing.assert_close(run("clipped")[0], clip(first) / 4 + clip(second) / 2)
    torch.testing.assert_close(run("trusting")[0], m * start.norm() / m.norm())


def test_commands_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ((_, _, commands),) = blocks(ROOT / "docs/inspecting.md", "sh")
    for command in commands.splitlines():
        cli.main(shlex.split(command)[1:])
        assert len(capsys.readouterr().out.splitlines()) > 10


def test_the_formulas_are_those_of_the_spec():
    ((_, _, shown),) = blocks(ROOT / "docs/algorithm.md", "math")
    assert shown == formulas.latex(spec.RANGER), (
        "paste in `ranger-compiled explain --stage spec --latex`"
    )


@pytest.mark.parametrize("block", blocks(ROOT / "docs/walkthrough.md", "text"), ids=lambda x: x[1])
def test_excerpts_are_real(block, capsys):
    def unnumbered(text):  # the numbers in generated names differ between versions of torch
        return {re.sub(r"(tmp|s|_|%|>\()\d+", r"\1", line.strip()) for line in text.splitlines()}

    _, stage, excerpt = block
    cli.main(["explain", "--shape", "768x3072", "--stage", *stage.split()])
    assert not unnumbered(excerpt) - unnumbered(capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


def test_the_demo_reaches_97_percent():
    output = python("examples/digits.py")
    assert float(re.search(r"Test accuracy: ([\d.]+)%", output)[1]) >= 97
