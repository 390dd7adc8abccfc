"""Ranger as pure functions, for `torch.compile`, `torch.func.vmap` and `torch.func.grad`."""

from ranger_compiled.functional.tree import init, step

__all__ = ["init", "step"]
