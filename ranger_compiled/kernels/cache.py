"""The process's kernels. Each variant is compiled and checked once, for all optimizers."""

import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from ranger_compiled import interrupts
from ranger_compiled.kernels import device_schedule, store, uploads
from ranger_compiled.kernels.check import check
from ranger_compiled.kernels.cpp import Cpp
from ranger_compiled.kernels.device_schedule import DeviceSchedule, Scheduling
from ranger_compiled.kernels.kernel import Kernel
from ranger_compiled.kernels.triton import Triton
from ranger_compiled.kernels.variant import Generated, Target, Variant

# By the type of the tensors' device. Putting another target here runs its kernels on that memory.
TARGETS: dict[str, Target] = {"cpu": Cpp(), "cuda": Triton()}

_log = logging.getLogger("ranger_compiled")
_lock = threading.Lock()
_kernels: dict[Variant | Scheduling, Any] = {}


class CompileError(RuntimeError):
    """A kernel could not be compiled, or failed its check against the eager step."""


def _checked(variant: Variant | Scheduling, generated: Generated) -> Any:
    # The check has to wait for its scratch results, once, whatever the user has forbidden.
    strictness = torch.cuda.get_sync_debug_mode() if variant.device.type == "cuda" else 0
    try:
        if strictness:
            torch.cuda.set_sync_debug_mode(0)
        if isinstance(variant, Variant):
            check(kernel := Kernel(variant, generated))
            return kernel
        device_schedule.check(schedule := DeviceSchedule(variant, generated))
        return schedule
    finally:
        if strictness:
            torch.cuda.set_sync_debug_mode(strictness)


def _compile(variant: Variant | Scheduling, generate: Callable[[Any], Generated]) -> Any:
    if variant.device.type not in TARGETS:
        raise RuntimeError(f"there are kernels for cpu and cuda, but not for {variant.device.type}")
    _log.info("Compiling a Ranger kernel (%s). The first can take half a minute.", variant)
    from ranger_compiled.kernels import inductor

    with inductor.without_modes():
        try:
            if stored := store.get(variant):
                return _checked(variant, stored)
        except Exception:
            _log.info("The stored kernel cannot be used, and will be replaced.", exc_info=True)
        kernel = _checked(variant, generate(variant))
        store.put(variant, kernel.generated)
    return kernel


def kernel(variant: Variant) -> Kernel:
    """Return the kernel for `variant`, or raise `CompileError`. Failures are remembered too."""
    return _cached(variant, variant.target.generate)


def schedule(variant: Scheduling) -> DeviceSchedule:
    return _cached(variant, device_schedule.generate)


def _cached(variant: Variant | Scheduling, generate: Callable[[Any], Generated]) -> Any:
    with _lock:
        if variant not in _kernels:
            if uploads.is_capturing():
                raise RuntimeError(
                    f"Ranger cannot compile a kernel ({variant}) while a CUDA graph is captured. "
                    "Take an ordinary step first, with gradients that are laid out as these are."
                )
            try:
                with interrupts.held():  # half of an import would fail every later compile
                    _kernels[variant] = _compile(variant, generate)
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
