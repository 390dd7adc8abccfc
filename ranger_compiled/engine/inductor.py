"""Compile a function of raw memory, through Inductor's private API.

Going straight to Inductor makes a call cost microseconds and leaves Dynamo's caches alone. What
comes back checks nothing, so `plan` checks every tensor and `check` tests every new kernel.
"""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._inductor import config
from torch._inductor.choices import InductorChoices
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ranger_compiled.engine import primitives

_OPTIONS = {
    # With the default thresholds, torch 2.11 to 2.16 spill a parameter-sized temporary.
    "realize_reads_threshold": 1000,
    "realize_opcount_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
    "split_reductions": False,
    # Memory is passed as an empty tensor.
    "size_asserts": False,
    "alignment_asserts": False,
    "nan_asserts": False,
    # Tuning would run the kernel again on the same memory.
    "max_autotune": False,
    "coordinate_descent_tuning": False,
    "benchmark_fusion": False,
    "triton.max_tiles": 1,  # the block sizes name one pointwise axis
    "triton.coalesce_tiling_analysis": False,
    "triton.multi_kernel": 0,
    "triton.cooperative_reductions": False,
    "triton.cudagraphs": False,
    "cpp_wrapper": False,
    "cpp.enable_unsafe_math_opt_flag": False,  # it would undo `precision`'s rounding
    "compile_threads": 1,  # a pool takes longer to start than one kernel takes to build
}


class _FixedBlocks(InductorChoices):
    """Gives Triton its block sizes. Tuned ones would change the order of sums from run to run."""

    def __init__(self, blocks: Mapping[str, int]) -> None:
        super().__init__()
        self.blocks = blocks

    def triton_kernel_kwargs(self, *arguments: Any) -> dict[str, Any]:
        from torch._inductor.codegen.triton import FixedTritonConfig

        fixed = FixedTritonConfig({**self.blocks, "num_stages": 1})
        return {**arguments[-1], "fixed_config": fixed, "override_persistent_reduction": False}


def build(
    function: Callable[..., Any],
    sizes: Mapping[str, int],
    memories: Mapping[str, torch.dtype],
    device: torch.device,
    blocks: Mapping[str, int],
    serial: bool,
) -> tuple[Callable[[list[Any]], Any], str, str]:
    """Compile `function(**sizes, **memories)` for all sizes; those given are only hints.

    Each memory is a 1-D tensor of unbounded length. Returns a callable that takes one list of
    those arguments, the FX graph as text, and the generated source.
    """
    names = (*sizes, *memories)
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes)
    arguments: list[Any] = []
    for name, hint in sizes.items():
        symbol = shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        arguments.append(shapes.create_symintnode(symbol, hint=hint, source=ConstantSource(name)))
    # Inductor's cache sees neither the block sizes nor how the primitives are lowered.
    tag = f"ranger_compiled {blocks} {zlib.crc32(Path(primitives.__file__).read_bytes())}"
    # Two stands for any number: the kernel takes as many threads as torch has when it runs.
    threads = {"cpp.threads": 1 if serial else 2, "cpp.dynamic_threads": not serial}
    with (
        config.patch(_OPTIONS | threads),
        torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        V.set_choices_handler(_FixedBlocks(blocks)),
    ):
        with mode:
            arguments += [torch.empty(2**59, dtype=x, device=device) for x in memories.values()]
            graph = make_fx(
                lambda *values: function(**dict(zip(names, values, strict=True))),
                decomposition_table=select_decomp_table(),
            )(*arguments)
        for node, name in zip(graph.graph.find_nodes(op="placeholder"), names, strict=True):
            node.target = node.name = name  # the generated code takes these names
        graph.graph.eliminate_dead_code()
        graph.recompile()
        text = graph.print_readable(print_output=False)
        primitives.share_values(graph)
        compiled: Any = compile_fx_inner(graph, arguments)
    return compiled.current_callable, text, compiled.source_code
