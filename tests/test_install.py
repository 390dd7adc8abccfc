from tests.training import ROOT, python


def test_a_built_wheel_trains_outside_the_checkout(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    python("-m", "zipfile", "--extract", wheel, tmp_path / "site")
    assert (tmp_path / "site/ranger_compiled/py.typed").exists()
    script = """
import torch, ranger_compiled
p = torch.ones(3, requires_grad=True)
optimizer = ranger_compiled.Ranger([p], compile=True)
for _ in range(6):
    p.sum().backward()
    optimizer.step()
print(p.max().item() < 1, ranger_compiled.__file__)
"""
    output = python("-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert output.startswith("True ")
    assert str(ROOT / "ranger_compiled") not in output
