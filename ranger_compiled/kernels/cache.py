"""The process's kernels. Each variant is compiled and checked once, for all optimizers."""

import logging
import threading

import torch

from ranger_compiled import interrupts
from ranger_compiled.kernels import store
from ranger_compiled.kernels.check import check
from ranger_compiled.kernels.cpp import Cpp
from ranger_compiled.kernels.kernel import Kernel
from ranger_compiled.kernels.triton import Triton
from ranger_compiled.kernels.variant import Target, Variant

# By the type of the tensors' device. Putting another target here runs its kernels on that memory.
TARGETS: dict[str, Target] = {"cpu": Cpp(), "cuda": Triton()}

_log = logging.getLogger("ranger_compiled")
_lock = threading.Lock()
_kernels: dict[Variant, Kernel | str] = {}


class CompileError(RuntimeError):
    """A kernel could not be compiled, or failed its check against the eager step."""


def _checked(kernel: Kernel) -> Kernel:
    # The check has to wait for its scratch results, once, whatever the user has forbidden.
    strictness = torch.cuda.get_sync_debug_mode() if kernel.variant.device.type == "cuda" else 0
    try:
        if strictness:
            torch.cuda.set_sync_debug_mode(0)
        check(kernel)
    finally:
        if strictness:
            torch.cuda.set_sync_debug_mode(strictness)
    return kernel


def _compile(variant: Variant) -> Kernel:
    if variant.device.type not in TARGETS:
        raise RuntimeError(f"there are kernels for cpu and cuda, but not for {variant.device.type}")
    _log.info("Compiling a Ranger kernel (%s). The first can take half a minute.", variant)
    from ranger_compiled.kernels import inductor

    with inductor.without_modes():
        try:
            if stored := store.get(variant):
                return _checked(Kernel(variant, stored))
        except Exception:
            _log.info("The stored kernel cannot be used, and will be replaced.", exc_info=True)
        kernel = _checked(Kernel(variant, variant.target.generate(variant)))
        store.put(variant, kernel.generated)
    return kernel


def kernel(variant: Variant) -> Kernel:
    """Return the kernel for `variant`, or raise `CompileError`. Failures are remembered too."""
    with _lock:
        if variant not in _kernels:
            try:
                with interrupts.held():  # half of an import would fail every later compile
                    _kernels[variant] = _compile(variant)
            except torch.OutOfMemoryError:
                raise  # no fault of the kernel's, so the next step tries again
            except Exception as error:
                _log.info("The compile failed.", exc_info=True)
                # Only the text is kept: a traceback would keep the caller's tensors alive.
                _kernels[variant] = f"{type(error).__name__}: {str(error).strip()[:500]}"
    result = _kernels[variant]
    if isinstance(result, str):
        raise CompileError(" ".join(result.split()))
    return result
