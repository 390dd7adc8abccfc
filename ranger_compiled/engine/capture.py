"""CUDA graph capture, which would freeze the step counts because they advance on the host."""

import torch


def refuse() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "Ranger's step cannot be captured in a CUDA graph: each replay would repeat this one "
            "step. Capture the forward and backward passes, and call step() after each replay."
        )
