"""Build a PTX module for the CPU with gcc, and run it."""

import ctypes
import hashlib
import subprocess
import tempfile
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from tests.gpu_simulation import translate

_FOLDER = Path(__file__).parent
# -O0 builds fastest, and leaves arithmetic between the calls that set its rounding mode.
_GCC = ["gcc", "-O0", "-shared", "-fPIC", "-fwrapv", "-frounding-math", "-ffp-contract=off"]
_FAULTS = {1: "misaligned address", 2: "shared memory access out of range", 3: "divergent barrier"}


class Program:
    def __init__(self, name: str, ptx: str, warps: int, shared_bytes: int):
        self.name = name
        self.warps = warps
        self.shared_bytes = shared_bytes
        # PyDLL keeps the GIL, which guards the runtime's global state.
        self.library = ctypes.PyDLL(_build(translate.to_c(ptx)))

    def run(self, grid: tuple[int, int, int], arguments: list[int], reverse: bool) -> None:
        words = (ctypes.c_uint64 * len(arguments))(*arguments)
        fault = self.library.launch(*grid, self.warps, self.shared_bytes, words, reverse)
        if fault:
            raise RuntimeError(f"Simulated CUDA error in {self.name}: {_FAULTS[fault]}")


def _build(source: str) -> str:
    """Return the library's path in Triton's cache, whose writes are atomic."""
    headers = [path.read_text() for path in sorted(_FOLDER.glob("*.h"))]
    cache = get_cache_manager(hashlib.sha256(repr([source, headers, _GCC]).encode()).hexdigest())
    if path := cache.get_file("simulated.so"):
        return path
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "simulated.so")
        command = [*_GCC, "-I", _FOLDER, "-o", library, "-xc", "-", "-lm"]
        subprocess.run(command, input=source, text=True, check=True)
        return cache.put(library.read_bytes(), library.name)
