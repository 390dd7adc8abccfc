import copy

import torch
from torch._dynamo.testing import CompileCounter

from ranger_compiled import Ranger
from ranger_compiled.kernels.kernel import Kernel
from tests import rules
from tests.training import assert_same, parameters, snapshot, train


def test_the_sources_are_those_of_the_kernels_that_step_calls(device, monkeypatch):
    optimizer = Ranger(
        [
            *parameters([(67, 9), (500, 37)], device),
            parameters([(6, 4)], device)[0].detach().t().requires_grad_(),
        ],
        compile=True,
    )
    before = {kernel.source for kernel in optimizer.explain().kernels}
    called, call = set(), Kernel.prepare_update
    monkeypatch.setattr(
        Kernel,
        "prepare_update",
        lambda self, *x: called.add(self.generated.source) or call(self, *x),
    )
    train(optimizer, 8)
    assert before == called == {kernel.source for kernel in optimizer.explain().kernels}
    assert all(("@triton.jit" if device == "cuda" else 'extern "C"') in source for source in called)


def test_the_table_names_parameters_traffic_and_the_first_update():
    text = str(Ranger(torch.nn.Linear(599, 100).named_parameters(), compile=True).explain())
    row = next(line for line in text.splitlines() if "kernel_0" in line)
    for cell in ("compiled", "float32", "cpu", "1 of 2", "none", "1,760,000", "weight"):
        assert cell in row
    assert "Updates begin at step 6" in text


def test_each_group_says_when_it_begins_and_eager_says_why():
    first, second = parameters([(3,), (3,)])
    groups = [
        {"params": first, "n_sma_threshold": 9},
        {"params": second, "degenerated_to_sgd": True},
    ]
    report = Ranger(groups, compile=False).explain()
    assert not report.kernels
    for part in (
        "eager: compile=False",
        "Group 0: Updates begin at step 10",
        "Group 1: Updates begin at step 1 ",
    ):
        assert part in str(report)


def test_explaining_changes_nothing():
    counter = CompileCounter()
    users = torch.compile(lambda x: x + 1, backend=counter)
    users(torch.ones(2))
    for steps in (0, 8):
        optimizer = train(Ranger(parameters(), compile=True), steps)
        twin, before, random = copy.deepcopy(optimizer), snapshot(optimizer), torch.get_rng_state()
        optimizer.explain()
        assert_same(optimizer, before)
        assert torch.equal(torch.get_rng_state(), random)
        assert_same(train(optimizer, 7), train(twin, 7))
    users(torch.ones(2))
    assert counter.frame_count == 1


def test_every_stage_is_saved(tmp_path):
    report = Ranger(parameters(), compile=True).explain()
    files = {path.name: path.read_text("utf-8") for path in report.save(tmp_path / "new")}
    assert "rho_inf = " in files["spec.txt"]
    assert "def update(theta" in files["lowered.py"]
    assert "aten.sqrt" in files["kernel_0.graph.txt"]
    assert files["kernel_0.py"] == report.kernels[0].source
    assert files["kernel_0.cpp"] == report.kernels[0].code
    assert files["kernel_0.cpp"].startswith("#include")
    assert files["kernel_0.cpp"] in files["kernel_0.py"]


def test_it_shows_the_rule_that_runs_under_the_rules_names(tmp_path):
    report = Ranger(parameters([(10, 100)]), rule=rules.TOTALS, compile=True).explain()
    files = {path.name: path.read_text("utf-8") for path in report.save(tmp_path)}
    assert "norm_t = gamma*norm + (1 - gamma)*Param.mean(m_t**2/scale**2)" in str(report)
    assert "Updates begin" not in str(report)
    assert "Model.sum(g**2)" in files["spec.txt"]
    assert r"\operatorname{max}_{\mathrm{Model}}" in files["spec.tex"]
    assert "def next_single(norm" in files["lowered.py"]
    for name in ("theta_in", "theta_out", "m_out", "beta1_in", "gamma_in", "norm_in"):
        assert name in report.kernels[0].code
    assert "in_ptr" not in report.kernels[0].code
    # Two passes come first: one reads θ and g, and one reads g, m and v.
    assert "49,333" in str(report)


def test_a_notebook_typesets_the_formulas_and_names_stay_text():
    shown = Ranger([("<b>$x$</pre>", parameters()[0])], compile=False).explain()._repr_markdown_()
    assert "$$\n\\begin{aligned}" in shown
    assert "&lt;b&gt;&#36;x&#36;&lt;/pre&gt;" in shown
