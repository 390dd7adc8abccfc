"""A Triton driver that compiles kernels for a real NVIDIA GPU and runs them on CPU memory.

It runs the compiler's PTX, so it cannot show faults in ptxas's machine code, in the use of streams
or in which device holds a tensor. A wild address kills the process.
"""

import struct
from pathlib import Path
from typing import NamedTuple

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from tests.gpu_simulation import torch_cuda
from tests.gpu_simulation.program import Program

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_FLOAT_FORMATS = {"fp32": "<f", "fp64": "<d"}


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int, int]
    warps: int
    ptx: str


launches: list[Launch] = []


def install(arch: int) -> None:
    """Simulate an sm_<arch> GPU for the rest of this process. Call it before any kernel runs."""
    triton.runtime.driver.set_active(_Driver(arch))
    torch_cuda.describe_device(arch)


class _Launcher:
    launch_count = 0

    def __init__(self, source, metadata):
        self.signature = source.signature
        self.name = metadata.name
        self.warps = metadata.num_warps
        # Triton gives a driver only the machine code, but leaves the PTX in its cache.
        path = get_cache_manager(metadata.hash).get_file(f"{source.name[:150]}.ptx")
        self.ptx = Path(path).read_text()
        self.program = Program(self.name, self.ptx, self.warps, metadata.shared)

    def __call__(self, x, y, z, stream, function, packed, metadata, on_enter, on_exit, *arguments):
        grid = (x, y, z)
        if not all(1 <= size <= limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
            raise RuntimeError(f"Simulated CUDA error in {self.name}: invalid grid {grid}")
        words = _words(tuple(self.signature.values()), arguments)
        scratch_pointers = [0, 0]
        launches.append(Launch(self.name, grid, self.warps, self.ptx))
        reverse = _Launcher.launch_count % 2 == 1
        _Launcher.launch_count += 1
        submit(lambda: self.program.run(grid, words + scratch_pointers, reverse), arguments)


def submit(run, arguments) -> None:
    """Run a launch. A graph that is being captured takes this function's place."""
    run()


def _words(type: str | tuple, value) -> list[int]:
    """Return the 64-bit words that pass an argument, or a tuple of arguments, to a kernel."""
    if isinstance(type, tuple):
        return [word for pair in zip(type, value, strict=True) for word in _words(*pair)]
    if type == "constexpr":
        return []
    if type in _FLOAT_FORMATS:
        return [int.from_bytes(struct.pack(_FLOAT_FORMATS[type], value), "little")]
    return [value if isinstance(value, int) else value.data_ptr()]


class _Loader:
    def get_device_properties(self, device):
        return {"max_shared_mem": torch_cuda.SHARED_MEMORY_BYTES}

    def load_binary(self, name, cubin, shared_bytes, device):
        module, function, registers, spills, max_threads = name, name, 0, 0, 1024
        return module, function, registers, spills, max_threads

    def unload_module(self, module):
        pass


class _Driver:
    launcher_cls = _Launcher
    utils = _Loader()

    def __init__(self, arch: int):
        self.target = GPUTarget("cuda", arch, warp_size=32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0
