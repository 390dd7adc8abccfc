import sys

import pytest

from ranger_compiled.explain.cli import main
from tests.training import python


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("explain --stage spec", "m_t = beta1*m + g_t*(1 - beta1)"),
        ("explain --stage spec --latex", r"\rho_\infty &= "),
        ("explain --shape 768x3072 --stage python", "expm1(t*log(beta2))"),
        ("explain --shape 768,3072 --stage graph", "aten.sqrt"),
        ("explain --shape 768x3072 --dtype bfloat16 --stage kernel", "at::BFloat16"),
        ("explain --shape 768x3072 --stage code", "loadu(theta_in + "),
        ("schedule", "The first rectified step is 6."),
        ("schedule --beta2 0.9 --threshold 10", "The first rectified step is 13."),
        ("schedule --beta2 0.5", "No step is ever rectified."),
    ],
)
def test_output(command, expected, capsys):
    main(command.split())
    assert expected in capsys.readouterr().out


def test_it_runs_as_a_module_and_plots(tmp_path):
    output = python("-m", "ranger_compiled", "schedule", "--plot", tmp_path / "a b.png")
    assert output.splitlines()[6].split() == ["6", "5.9942", "0.001998", "0.012911"]
    assert (tmp_path / "a b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("", "explain,schedule"),
        ("explain --stage kernel", "--shape"),
        ("explain --stage kernel --shape 3x", "768x3072"),
        ("explain --stage kernel --shape 3 --dtype int8", "float32"),
        ("explain --stage kernel --shape 3 --device gpu", "cuda"),
        ("explain --stage mlir --shape 3", "pip install torch-mlir"),
        ("schedule --beta2 1", "[0, 1)"),
        ("schedule --threshold 3", "4 or more"),
        ("schedule --plot x.png", "pip install matplotlib"),
    ],
)
def test_a_mistake_gets_one_line_of_advice(command, advice, capsys, monkeypatch):
    for extra in ("torch_mlir", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert advice in line
