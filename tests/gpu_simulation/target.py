"""The package's own Triton target, on CPU memory."""

import torch

from ranger_compiled.kernels.triton import Triton
from ranger_compiled.kernels.variant import as_tensor


class Simulated(Triton):
    def gpu(self, device):
        return torch.device("cuda", 0)

    def upload(self, numbers, device):
        return as_tensor(numbers).clone()
