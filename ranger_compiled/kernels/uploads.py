"""Put numbers on a device without waiting for it, and without pinning memory."""

import contextlib
import contextvars
from array import array
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_LONGEST_COPY = 1 << 16  # bytes. CUDA queues a copy up to this size, even from pageable memory
_STREAMS = 32  # in the pool of each device
_DTYPES = {"q": torch.int64, "f": torch.float32, "d": torch.float64}


def is_capturing() -> bool:
    """Say whether a CUDA graph is recording the current stream."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def uploaded(numbers: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a number, or nested lists of them, on `device`."""
    return moved(torch.tensor(numbers, dtype=dtype, device="cpu"), device)


def uploaded_array(numbers: array, device: torch.device) -> Tensor:
    return moved(torch.frombuffer(numbers, dtype=_DTYPES[numbers.typecode]), device)


def moved(source: Tensor, device: torch.device) -> Tensor:
    if reserve := _in_use.get():
        return reserve.hold(source)
    if device.type != "cuda" or source.nbytes <= _LONGEST_COPY:
        return source.to(device, non_blocking=device.type == "cuda")
    return _copy(torch.empty_like(source, device=device), source)


def _copy(target: Tensor, source: Tensor) -> Tensor:
    length = _LONGEST_COPY // source.itemsize
    for to, part in zip(target.view(-1).split(length), source.view(-1).split(length), strict=True):
        to.copy_(part, non_blocking=True)
    return target


class Reserve:
    """Memory for what a captured step uploads, which is written once and read by every replay.

    It is set aside beforehand, as a graph's own memory is overwritten during each replay.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._free = torch.empty(0, dtype=torch.uint8, device=device)
        self.kept: list[Any] = []  # all that graphs refer to

    def refill(self, size: int) -> None:
        """Outside a capture, see that at least `size` bytes are free."""
        if len(self._free) < size:
            with torch.cuda.stream(self._stream):  # so that no other stream is still using them
                self._free = torch.empty(2 * size, dtype=torch.uint8, device=self._device)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)

    def _side_stream(self) -> Any:
        """torch hands out its streams in turn, so ours may be one that the capture has too."""
        for _ in range(_STREAMS):
            with torch.cuda.stream(self._stream):
                if not is_capturing():
                    break
            self._stream = torch.cuda.Stream(self._device)
        return torch.cuda.stream(self._stream)

    def hold(self, source: Tensor) -> Tensor:
        """Copy `source` on a stream that is not being recorded, and have the graph wait for it."""
        if source.nbytes > len(self._free):
            raise RuntimeError(
                "Ranger has used up the memory that it set aside for CUDA graphs. "
                "Take an ordinary step between captures."
            )
        target = self._free[: source.nbytes].view(source.dtype).view(source.shape)
        self._free = self._free[source.nbytes + -source.nbytes % 16 :]
        copied = torch.cuda.Event(external=True)
        with self._side_stream():
            _copy(target, source)
            copied.record()
        torch.cuda.current_stream(self._device).wait_event(copied)
        self.kept += target, copied
        return target


_in_use: contextvars.ContextVar[Reserve | None] = contextvars.ContextVar("reserve", default=None)
