"""Answer what Inductor asks the CUDA driver while it generates code for fake CUDA tensors."""

from types import SimpleNamespace

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import scheduler
from torch._inductor.runtime import triton_helpers

SHARED_MEMORY_BYTES = 163 * 1024


def describe_device(arch: int) -> None:
    """Describe one device, cuda:0. CUDA stays unavailable, so no real tensor can go there."""
    major, minor = divmod(arch, 10)
    properties = SimpleNamespace(
        name=f"Simulated sm_{arch}",
        gcnArchName=f"Simulated sm_{arch}",
        major=major,
        minor=minor,
        multi_processor_count=108,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
        total_memory=80 * 2**30,
        L2_cache_size=40 * 2**20,
        shared_memory_per_block=48 * 1024,
        shared_memory_per_block_optin=SHARED_MEMORY_BYTES,
        shared_memory_per_multiprocessor=SHARED_MEMORY_BYTES + 1024,
    )
    # torch.cuda reads the name and the capability from the properties.
    torch.cuda.get_device_properties = lambda device=None: properties
    torch.cuda.current_device = lambda: 0
    torch.cuda._exchange_device = lambda index: 0
    torch.cuda._maybe_exchange_device = lambda index: 0  # Dynamo needs two functions
    # These hold their own references to the real functions.
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.Worker.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.current_device = staticmethod(torch.cuda.current_device)
    scheduler.has_triton = lambda: True
    # Generated modules call this on import, and it accepts only a real driver.
    triton_helpers.set_driver_to_gpu = lambda: None
