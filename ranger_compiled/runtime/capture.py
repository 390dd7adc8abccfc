"""Refuse to be recorded in a CUDA graph whose replays would not be true steps."""

from ranger_compiled.kernels.uploads import is_capturing

NOT_CAPTURABLE = (
    "each replay would repeat this one step. Build the optimizer with capturable=True, or call "
    "step() after each replay."
)
NOT_WARM = (
    "each replay would set up the state again. Take an ordinary step first, with the same "
    "parameters, and again after load_state_dict() or add_param_group()."
)
NOT_ON_ONE_GPU = "every parameter must have a compiled kernel, on one GPU. See explain()."
OPTION_ON_HOST = "replays cannot follow an option that is a tensor on the CPU. Put it on the GPU."
DETACHED = (
    "This step has a parameter with no kernel on the GPU, so the counts move to the host. Before "
    "replaying a CUDA graph of Ranger's step, take an ordinary step without that parameter."
)


def refuse(reason: str) -> None:
    """Raise if a capture is under way."""
    if is_capturing():
        raise RuntimeError(f"Ranger's step cannot be captured in a CUDA graph: {reason}")
