"""Three small ops, and how Inductor lowers them. This is private API; `check` tests the result."""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V, ops

# `memory[starts[..., None] + arange(width)]`, as a load and a store. ATen's own indexing ops would
# gather element by element or wrap negative indices, and `index_put_` does not fuse when
# deterministic algorithms are on.
_library = torch.library.Library("ranger_compiled", "FRAGMENT")
_library.define("load(Tensor memory, Tensor starts, SymInt width) -> Tensor")
_library.define("store(Tensor(a!) memory, Tensor starts, Tensor rows) -> ()")
_library.define("shared(Tensor x) -> Tensor")
load = torch.ops.ranger_compiled.load.default
store = torch.ops.ranger_compiled.store.default
_shared = torch.ops.ranger_compiled.shared.default
torch.library.register_fake(_shared, lambda x: torch.empty_like(x))
torch.library.register_fake(load, lambda memory, at, width: memory.new_empty(*at.shape, width))
torch.library.register_fake(store, lambda memory, starts, rows: None)


def _indexer(memory: Any, starts: Any) -> Callable[[Any], Any]:
    start, size = starts.make_loader(), memory.get_size()[0]
    return lambda at: [
        ops.indirect_indexing(start(at[:-1]), size, check=False, wrap_neg=False) + at[-1]
    ]


@register_lowering(load, type_promotion_kind=None)
def _lower_load(memory: Any, starts: Any, width: Any) -> Any:
    index, read = _indexer(memory, starts), memory.make_loader()
    return ir.Pointwise.create(
        device=memory.get_device(),
        dtype=memory.get_dtype(),
        inner_fn=lambda at: read(index(at)),
        ranges=[*starts.get_size(), width],
    )


@register_lowering(store, type_promotion_kind=None)
def _lower_store(memory: Any, starts: Any, rows: Any) -> None:
    scatter = ir.Scatter(
        device=memory.get_device(),
        dtype=memory.get_dtype(),
        inner_fn=rows.make_loader(),
        ranges=rows.get_size(),
        output_indexer=_indexer(memory, starts),
    )
    buffer = ir.ComputedBuffer(
        name=None, layout=ir.MutationLayoutSHOULDREMOVE(memory), data=scatter
    )
    buffer.name = V.graph.register_buffer(buffer)
    V.graph.register_operation(buffer)


@register_lowering(_shared, type_promotion_kind=None)
def _lower_shared(x: Any) -> Any:
    compute = x.make_loader()
    values: dict[Any, Any] = {}

    def inner_fn(at: Any) -> Any:
        key = V.ops, *at  # each pass over the kernel has a handler of its own
        if key not in values:
            values[key] = compute(at)
        return values[key]

    return ir.Pointwise.create(
        device=x.get_device(), dtype=x.get_dtype(), inner_fn=inner_fn, ranges=x.get_size()
    )


def share_values(module: torch.fx.GraphModule) -> None:
    """Have each value with several users traced once.

    Torch 2.11 to 2.16 trace it again for each use, which takes exponential time: 40 s for float16.
    """
    for node in list(module.graph.nodes):
        if (
            node.op == "call_function"
            and len(node.users) > 1
            and torch.is_tensor(node.meta.get("val"))
        ):
            with module.graph.inserting_after(node):
                once = module.graph.call_function(_shared, (node,))
            once.meta = dict(node.meta)
            node.replace_all_uses_with(once)
            once.args = (node,)
    module.recompile()
