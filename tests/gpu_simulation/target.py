"""The package's own Triton target, on CPU memory."""

import torch

from ranger_compiled.kernels import cache
from ranger_compiled.kernels.triton import Triton
from tests.gpu_simulation import driver


class Simulated(Triton):
    def gpu(self, device):
        return torch.device("cuda", 0)


def install(arch):
    """Step CPU tensors with the kernels for sm_<arch>, for the rest of this process."""
    driver.install(arch)
    cache.TARGETS["cpu"] = Simulated()
