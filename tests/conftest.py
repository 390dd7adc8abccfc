import hypothesis
import pytest
import torch

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--simulate-gpu",
        type=int,
        choices=(80, 90),
        help="step CPU tensors with the Triton kernels for this architecture",
    )


def pytest_ignore_collect(collection_path, config):
    if collection_path.name == "gpu_simulation" and not config.getoption("simulate_gpu"):
        return True


@pytest.fixture(scope="session", autouse=True)
def simulated_gpu(request):
    if not (arch := request.config.getoption("simulate_gpu")):
        yield
        return
    from tests.gpu_simulation import driver, target

    target.install(arch)
    yield
    assert any(x.name == "update_tiles" for x in driver.launches), "no kernel was launched"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("cpp") and config.getoption("simulate_gpu"):
            item.add_marker(pytest.mark.skip(reason="needs the CPU's own kernels"))
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["compiled", "eager"])
def compile(request):
    return request.param
