"""Generated source, kept in Inductor's cache folder so that a new process need not trace again."""

import contextlib
import json
from pathlib import Path

import sympy
import torch
from torch._inductor import codecache, config
from torch._inductor.cpu_vec_isa import pick_vec_isa

from ranger_compiled.engine.kernel import Variant

_OURS = [path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


def _path(variant: Variant) -> Path:
    """Name a file after everything that generating a kernel depends on."""
    device = variant.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else str(pick_vec_isa())
    tools = codecache.torch_key(), codecache.CacheBase.get_system(), sympy.__version__
    key = codecache.code_hash(
        repr((variant, hardware, tools, config.save_config_portable(), _OURS))
    )
    return Path(codecache.get_path(key, "json", "ranger_compiled")[2])


def _is_on() -> bool:
    return config.fx_graph_cache and not config.force_disable_caches


def get(variant: Variant) -> tuple[str, str] | None:
    """Return the graph and the source that `put` was given, in any process."""
    if _is_on():
        with contextlib.suppress(FileNotFoundError, ValueError):  # a crash can leave it empty
            graph, source = json.loads(_path(variant).read_text())
            return graph, source
    return None


def put(variant: Variant, graph: str, source: str) -> None:
    if _is_on():
        codecache.write_atomic(str(_path(variant)), json.dumps([graph, source]), make_dirs=True)
