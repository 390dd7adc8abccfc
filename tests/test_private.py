"""Private names of torch are few, and only the kernels cannot do without them."""

import re

from tests.training import ROOT, python

LOSE_THEM = """
import sys, pytest, torch, torch._dynamo, torch._inductor.virtualized

del torch._C._dynamo.guards.TensorGuards, torch._foreach_copy_, torch._dynamo.comptime.comptime
increment = torch._C._increment_version
del torch._C._increment_version
torch.autograd.graph.increment_version = increment  # the public name would follow a renaming
sys.modules["torch._inductor.choices"] = None

from ranger_compiled import EagerFallbackWarning, Ranger, functional, private
from tests.training import assert_same, gradients, parameters, params_of, train

assert private.passes is private._PythonGuard.check
shapes = [(5, 37), (37,), (4, 3, 3, 3), (), (6, 2)]
with pytest.warns(EagerFallbackWarning, match="choices"):
    optimizer = train(Ranger(parameters(shapes), lr=0.1), 13)
params = [x.detach() for x in parameters(shapes)]
state = functional.init(params)
for t in range(13):
    params, state = functional.step(params, gradients(params, t), state, lr=0.1)
torch.testing.assert_close(params_of(optimizer), params)

optimizer.state[params_of(optimizer)[0]]["exp_avg"] = torch.zeros(1, 37)
with pytest.raises(ValueError, match="exp_avg"):
    optimizer.step()
"""


def test_the_import_and_eager_steps_survive_the_loss_of_private_names():
    python("-c", LOSE_THEM)


def test_the_docs_list_the_files_that_use_private_names():
    private = re.compile(r"torch[\w.]*\._[a-zA-Z]|from torch\S* import _|\"_(local|spec|fsdp)")
    package = ROOT / "ranger_compiled"
    users = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if private.search(path.read_text("utf-8"))
    }
    assert users == {"private.py", "kernels/inductor.py", "runtime/sharding.py"}
    listed = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Private API")[2]
    assert all(f"`{name}`" in listed for name in users)
