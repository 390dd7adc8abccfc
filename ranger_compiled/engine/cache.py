"""The process's kernels. Each variant is compiled and checked once, for all optimizers."""

import contextvars
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from ranger_compiled.engine.check import check
from ranger_compiled.engine.kernel import Kernel, Variant

_log = logging.getLogger("ranger_compiled")
_lock = threading.Lock()
_kernels: dict[Variant, Kernel | Exception] = {}


class CompileError(RuntimeError):
    """A kernel could not be compiled, or failed its check against the eager step."""


def _compile(variant: Variant) -> Kernel:
    if variant.device.type not in ("cpu", "cuda"):
        raise RuntimeError(f"there are kernels for cpu and cuda, but not for {variant.device.type}")
    _log.info("Compiling a Ranger kernel (%s). The first can take half a minute.", variant)
    kernel = Kernel(variant)
    # The check has to wait for its scratch results, once, whatever the user has forbidden.
    strictness = torch.cuda.get_sync_debug_mode() if variant.device.type == "cuda" else 0
    try:
        if strictness:
            torch.cuda.set_sync_debug_mode(0)
        check(kernel)
    finally:
        if strictness:
            torch.cuda.set_sync_debug_mode(strictness)
    return kernel


def kernel(variant: Variant) -> Kernel:
    """Return the kernel for `variant`, or raise `CompileError`. Failures are remembered too."""
    with _lock:
        if variant not in _kernels:
            if variant.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError("Ranger cannot compile during capture. Take one step before it.")
            # A new thread is free of the caller's autocast, inference mode and dispatch state.
            with ThreadPoolExecutor(1) as thread:
                job = thread.submit(contextvars.copy_context().run, _compile, variant)
            error = job.exception()
            _kernels[variant] = error if isinstance(error, Exception) else job.result()
    result = _kernels[variant]
    if isinstance(result, Exception):
        cause = str(result).strip().partition("\n")[0]
        raise CompileError(f"{type(result).__name__}: {cause}") from result
    return result
