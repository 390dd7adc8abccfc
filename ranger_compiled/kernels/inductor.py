"""Compile a routine to bare loops, through Inductor's private API.

Going straight to Inductor leaves Dynamo's caches and settings alone. The loops are never edited.
They check nothing, so the runtime checks every tensor, and `check` tests every new kernel.
"""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import ConstantSource
from torch._inductor import codecache, config, ir
from torch._inductor.choices import InductorChoices
from torch._inductor.codegen.common import KernelArgs
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.cpu_vec_isa import pick_vec_isa
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import register_lowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from ranger_compiled.kernels import elementary
from ranger_compiled.kernels.routines import EACH, Routine
from ranger_compiled.kernels.variant import PIECE

CPP_LOADER = "from torch._inductor.codecache import CppPythonBindingsCodeCache as Bindings"
TRITON_IMPORTS = """\
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_helpers import libdevice, math as tl_math
"""

_OPTIONS = {
    # With the default thresholds, torch 2.11 to 2.16 keep values in a temporary as long as a row.
    "realize_reads_threshold": 1000,
    "realize_opcount_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
    "split_reductions": False,
    "aggressive_fusion": True,
    "inplace_buffers": False,
    "max_autotune": False,
    "benchmark_fusion": False,
    "benchmark_kernel": False,
    "triton.max_tiles": 1,
    "triton.coalesce_tiling_analysis": False,
    "triton.multi_kernel": 0,
    "triton.cooperative_reductions": False,
    "cpp_wrapper": False,
    "cpu_backend": "cpp",
    "cpp.threads": 1,  # the shell starts the threads
    "cpp.dynamic_threads": False,
    "cpp.enable_unsafe_math_opt_flag": False,  # it would undo `precision`'s rounding
    "compile_threads": 1,  # a pool takes longer to start than one kernel takes to build
}


class Loops(NamedTuple):
    """A routine's code. It reads `x_in`, writes `x_out` and keeps one number in `x_tmp`."""

    name: str
    graph: str
    body: str
    arrays: dict[str, torch.dtype]  # by those names
    sizes: dict[str, str]  # what the body calls its sizes, and their values: "n" or a number


_library = torch.library.Library("ranger_compiled", "FRAGMENT")
_library.define("shared(Tensor x) -> Tensor")
_shared = torch.ops.ranger_compiled.shared.default
torch.library.register_fake(_shared, lambda x: torch.empty_like(x))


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


def _share_values(module: torch.fx.GraphModule) -> None:
    """Have each value with several users traced once.

    Torch 2.11 to 2.16 trace it again for each use, which takes exponential time: 40 s for float16.
    """
    for node in list(module.graph.nodes):
        is_tensor = torch.is_tensor(node.meta.get("val"))
        if node.op == "call_function" and len(node.users) > 1 and is_tensor:
            with module.graph.inserting_after(node):
                once = module.graph.call_function(_shared, (node,))
            once.meta = dict(node.meta)
            node.replace_all_uses_with(once)
            once.args = (node,)
    module.recompile()


class _Choices(InductorChoices):
    """Fuses all that may be fused. Triton gets fixed blocks, which fix the order of sums."""

    def __init__(self, block: int) -> None:
        super().__init__()
        self.block = block

    can_fuse = can_fuse_horizontal = staticmethod(lambda *_: True)  # type: ignore[assignment]

    def triton_kernel_kwargs(self, kind: Any, features: Any, *rest: Any) -> dict[str, Any]:
        from torch._inductor.codegen.triton import FixedTritonConfig

        blocks = {"XBLOCK": 1, "R0_BLOCK": self.block}
        fixed = FixedTritonConfig(blocks if features.is_reduction() else {"XBLOCK": self.block})
        return {**rest[-1], "fixed_config": fixed, "override_persistent_reduction": False}


class _NamedArguments(KernelArgs):
    """Has Inductor write the rule's names where it would write in_ptr0 and out_ptr0."""

    def __init__(self, names: Mapping[str, str]) -> None:
        super().__init__()
        self.names = names

    def _lookup(self, prefix: str, table: Any, name: Any) -> str:  # type: ignore[override]
        if prefix not in ("in_ptr", "out_ptr", "seed"):  # the last is any name that starts so
            return super()._lookup(prefix, table, name)
        table[name] = self.names.get(name, f"{name}_tmp")
        return table[name]


def to_dtype_bitcast(x: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> str:
    """Cast a whole vector. Torch 2.11 to 2.16 would take its elements one by one."""
    return f"__builtin_bit_cast({V.kernel._get_vec_type(dtype)}, {x})"


def _cpp(backend: Any, names: Mapping[str, str], block: int) -> tuple[Any, str, dict[str, Any]]:
    groups, reset = [], backend.reset_kernel_group

    def start_group() -> None:
        reset()
        backend.kernel_group.args = _NamedArguments(names)
        backend.kernel_group.call_kernel = lambda *_: groups.append(backend.kernel_group)

    backend.reset_kernel_group, backend.define_kernel = start_group, lambda *_: "unused"
    start_group()
    with mock.patch.object(CppVecOverrides, "to_dtype_bitcast", staticmethod(to_dtype_bitcast)):
        V.graph.scheduler.codegen()
    if len(groups) != 1:
        raise RuntimeError(f"Inductor wrote {len(groups)} C++ kernels for a row, and not one")
    return groups[0].args, groups[0].loops_code.getvalue(), {}


def _triton(backend: Any, names: Mapping[str, str], block: int) -> tuple[Any, str, dict[str, Any]]:
    kernels = []

    class Kept(backend.kernel_type):
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)
            self.args = _NamedArguments(names)

        def call_kernel(self, *_: Any, **__: Any) -> None:
            kernels.append(self)

    backend.kernel_type, backend.define_kernel = Kept, lambda *_: "unused"
    V.graph.scheduler.codegen()
    if len(kernels) != 1:
        raise RuntimeError(f"Inductor wrote {len(kernels)} Triton kernels for a row, and not one")
    (kernel,) = kernels
    sizes = {f"{tree.prefix}numel": tree.numel for tree in kernel.active_range_trees()}
    blocks = {"XBLOCK": 1, "R0_BLOCK": block} if len(sizes) > 1 else {"XBLOCK": block}
    return kernel.args, kernel.body.getvalue(), sizes | blocks


def _traced(routine: Routine, device: torch.device, n: Any) -> tuple[Any, list[Any], list[str]]:
    """Return the routine's graph, examples of its inputs, and the names of its outputs.

    `make_fx` would do, but that it sets a flag of the whole process, which fails any compiled
    function that another thread calls meanwhile.
    """
    inputs = {
        name: torch.empty(n if length == EACH else length, dtype=dtype, device=device)
        for name, (dtype, length) in routine.inputs.items()
    }
    graph, nothing = torch.fx.Graph(), torch.fx.GraphModule({}, torch.fx.Graph())
    table = {**select_decomp_table(), **(elementary.DECOMPOSITIONS if device.type == "cpu" else {})}
    recorder = proxy_tensor.DecompositionInterpreter(nothing, graph, table)
    tracer = recorder.tracer
    tracer.symnode_tracker = proxy_tensor._SymNodeDict()  # that of torch 2.11 cannot hold `n`
    for name, x in {"n": n, **{f"{name}_in": x for name, x in inputs.items()}}.items():
        proxy = torch.fx.Proxy(graph.placeholder(name), tracer)
        proxy_tensor.track_tensor_tree(x, proxy, constant=None, tracer=tracer)
    with recorder.mode, proxy_tensor.decompose(table):
        results = routine.function(n, inputs)
        copies = [x.clone() for x in results.values()]  # each output needs a store of its own
    graph.output([proxy_tensor.get_proxy_slot(x, tracer).proxy.node for x in copies])
    graph.eliminate_dead_code()
    return torch.fx.GraphModule({}, graph), [n, *inputs.values()], list(results)


def compiled(routine: Routine, device: torch.device, block: int = 0) -> Loops:
    """Return Inductor's C++ or Triton for `routine`, for rows of any length n."""
    shapes, source = ShapeEnv(duck_shape=False), ConstantSource("n")
    mode, symbol = (
        FakeTensorMode(shape_env=shapes),
        shapes.create_symbol(PIECE, source, DimDynamic.DYNAMIC),
    )
    with (
        compile_lock,  # Inductor's settings are the process's
        config.patch(_OPTIONS),
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        V.set_choices_handler(_Choices(block)),
    ):
        with mode:
            n = shapes.create_symintnode(symbol, hint=PIECE, source=source)
            module, examples, outputs = _traced(routine, device, n)
        graph = f"# {routine.name}\n{module.print_readable(print_output=False)}"
        _share_values(module)
        with torch.no_grad(), V.set_fake_mode(mode), DebugContext():
            lowering = GraphLowering(module, examples, shapes)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*examples)
                return _loops(routine.name, graph, outputs, device, block)


def _loops(name: str, graph: str, outputs: list[str], device: torch.device, block: int) -> Loops:
    lowering = V.graph
    lowering.init_wrapper_code()
    lowering._update_scheduler()
    results = dict(zip(lowering.get_output_names(), outputs, strict=True))
    names = {x: x for x in lowering.graph_input_names} | {x: f"{y}_out" for x, y in results.items()}
    nodes = lowering.scheduler.nodes
    writers = [x for x in nodes if results.keys() & x.get_buffer_names()]
    has_elements = any(lowering.get_numel(x) != 1 for x in results)
    if any(x.is_extern() for x in nodes) or (has_elements and writers != nodes[-1:]):
        raise RuntimeError(f"Inductor did not fuse {name} into one loop")

    backend: Any = lowering.scheduler.get_backend(device)
    if device.type == "cpu":
        arguments, body, sizes = _cpp(backend, names, block)
    else:
        arguments, body, sizes = _triton(backend._triton_scheduling, names, block)
    arrays = {}
    for buffer, array in (arguments.input_buffers | arguments.output_buffers).items():
        if isinstance(array, str):  # otherwise Inductor has kept it in registers
            if buffer not in names and lowering.get_numel(buffer) != 1:
                raise RuntimeError(f"Inductor needs a temporary as long as a row for {name}")
            arrays[array] = lowering.get_dtype(buffer)
    sizes |= {inner: outer for outer, inner in arguments.sizevars.items()}
    sizes = {x: "n" if getattr(y, "is_Symbol", False) else str(int(y)) for x, y in sizes.items()}
    return Loops(name, graph, body.rstrip(), arrays, sizes)


def load(source: str) -> ModuleType:
    """Run `source` as a module, which builds its code or finds it built."""
    codecache.output_code_log.debug("Output code: \n%s", source)  # for TORCH_LOGS=output_code
    with config.patch(_OPTIONS):
        try:
            return codecache.PyCodeCache.load(source)
        except ImportError as error:
            if not error.path or not Path(error.path).is_relative_to(codecache.cache_dir()):
                raise
            # A process that was killed while it linked has left part of a library.
            Path(error.path).unlink(missing_ok=True)
            for key in list(codecache.CppPythonBindingsCodeCache.cache):
                if key in error.path:
                    del codecache.CppPythonBindingsCodeCache.cache[key]
            return codecache.PyCodeCache.load(source)


def cpu_features() -> str:
    return str(pick_vec_isa())


def cache_path(key: bytes) -> Path | None:
    """Name a file in Inductor's cache for `key`, torch and its settings. None means no caching."""
    if config.force_disable_caches or not config.fx_graph_cache:
        return None
    tools = codecache.torch_key(), config.save_config_portable()
    name = codecache.code_hash(repr(tools).encode() + key)
    return Path(codecache.get_path(name, "json", "ranger_compiled")[2])


def write_to_cache(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):  # a full disk is no reason to give up a good kernel
        codecache.write_atomic(str(path), text, make_dirs=True)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Leave whatever modes the first step was called in."""
    with torch.inference_mode(False), _disable_current_modes(), torch.device("cpu"):
        yield
