"""Generated source, kept in Inductor's cache folder so that a new process need not trace again."""

import json
from pathlib import Path
from typing import Any

import sympy

from ranger_compiled.kernels.variant import Generated


def _read_package() -> list[bytes]:
    return [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]


_IMPORTED = _read_package()


def _path(variant: Any) -> Path | None:
    """Name a file after everything that generating a kernel depends on. None means no caching."""
    from ranger_compiled.kernels import inductor

    # After an upgrade or an edit, this process runs neither the old package nor the new one.
    if _read_package() != _IMPORTED:
        return None
    target = type(variant.target).__name__, variant.target.hardware(variant.device)
    key = variant._replace(rule=variant.rule.text, target=target), sympy.__version__
    return inductor.cache_path(b"".join([repr(key).encode(), *_IMPORTED]))


def get(variant: Any) -> Generated | None:
    """Return what `put` was given, in any process."""
    path = _path(variant)
    return Generated(*json.loads(path.read_text())) if path and path.exists() else None


def put(variant: Any, generated: Generated) -> None:
    from ranger_compiled.kernels import inductor

    if path := _path(variant):
        inductor.write_to_cache(path, json.dumps(generated))
