"""Generated source, kept in Inductor's cache folder so that a new process need not trace again."""

import contextlib
import json
from pathlib import Path

import sympy
import torch

from ranger_compiled.engine.kernel import Variant


def _read_package() -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


_IMPORTED = _read_package()


def _path(variant: Variant) -> Path | None:
    """Name a file after everything that generating a kernel depends on. None means no caching."""
    from torch._inductor import codecache, config  # slow to import
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    # After an upgrade or an edit, this process runs neither the old package nor the new one.
    if config.force_disable_caches or not config.fx_graph_cache or _read_package() != _IMPORTED:
        return None
    device = variant.device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else str(pick_vec_isa())
    tools = codecache.torch_key(), codecache.CacheBase.get_system(), sympy.__version__
    key = repr((variant, hardware, tools, config.save_config_portable())).encode()
    name = codecache.code_hash(b"".join([key, *_IMPORTED]))
    return Path(codecache.get_path(name, "json", "ranger_compiled")[2])


def get(variant: Variant) -> list[str] | None:
    """Return the graph and the source that `put` was given, in any process."""
    path = _path(variant)
    return json.loads(path.read_text()) if path and path.exists() else None


def put(variant: Variant, graph: str, source: str) -> None:
    from torch._inductor.codecache import write_atomic

    with contextlib.suppress(OSError):  # a full disk is no reason to give up a good kernel
        if path := _path(variant):
            write_atomic(str(path), json.dumps([graph, source]), make_dirs=True)
