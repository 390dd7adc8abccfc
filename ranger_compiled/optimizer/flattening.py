"""Notice that a group's matrices were swapped for flat tensors, as DeepSpeed's ZeRO does."""

from typing import Any

from torch import Tensor

from ranger_compiled import options
from ranger_compiled.ir import Rule
from ranger_compiled.runtime import inputs


def _shape(param: Tensor) -> tuple[int, ...]:
    """DeepSpeed may have emptied a parameter before the optimizer sees it. A lazy one has none."""
    return tuple(getattr(param, "ds_shape", param.shape if inputs.is_built(param) else ()))


class Shapes:
    """What the groups held when they were added."""

    def __init__(self) -> None:
        self._largest: dict[int, tuple[int, ...]] = {}  # by group: a shape of the most dimensions
        self._vectors: set[tuple[int, ...]] = set()

    def record(self, index: int, group: dict[str, Any]) -> None:
        shapes = list(map(_shape, group["params"]))
        self._largest[index] = max(shapes, key=len, default=())
        self._vectors.update(x for x in shapes if len(x) == 1)

    def check(self, rule: Rule, groups: list[dict[str, Any]]) -> None:
        """Raise if a group that needs its matrices has only vectors, and new ones among them."""
        for index, group in enumerate(groups):
            ndim = len(self._largest.get(index, ()))
            if ndim < 2 or any(len(_shape(x)) > 1 for x in group["params"]):
                continue
            new = [x for x in map(_shape, group["params"]) if x and x not in self._vectors]
            if new and inputs.needs_shapes(rule, ndim, options.Reader(rule).read(group)):
                raise ValueError(
                    f"the matrices of group {index} were replaced by a flat tensor, as DeepSpeed's "
                    "ZeRO does, so the shapes that gradient centralization and other reductions "
                    "need are gone. Use fully_shard (FSDP2), or pass use_gc=False to a rule with "
                    "no other reduction, and no max_grad_norm."
                )
