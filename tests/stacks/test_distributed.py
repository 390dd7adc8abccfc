import socket

import pytest

from ranger_compiled import Ranger
from tests.stacks import ranks
from tests.training import python

pytestmark = pytest.mark.xdist_group("ranks")
LOOPBACK = socket.if_indextoname(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    python("-m", "tests.stacks.ranks", folder, GLOO_SOCKET_IFNAME=LOOPBACK, CUDA_VISIBLE_DEVICES="")
    return folder


@pytest.mark.parametrize("scenario", [x.__name__ for x in ranks.SCENARIOS])
def test_on_two_ranks(folder, scenario):
    for rank in range(2):
        outcome = (folder / f"{scenario}.{rank}").read_text()
        assert outcome == "ok", outcome


def test_a_checkpoint_of_two_ranks_resumes_on_one(folder):
    model = ranks.network(seed=1)
    optimizer = Ranger(model.parameters(), compile=True)
    ranks.assert_as_one_process(ranks.resume(model, optimizer, folder / "dcpFalse"))


def test_the_torchrun_example_learns():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    output = python(
        *launch, "examples/sharded.py", GLOO_SOCKET_IFNAME=LOOPBACK, CUDA_VISIBLE_DEVICES=""
    )
    losses = [float(line.split()[-1]) for line in output.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 5
