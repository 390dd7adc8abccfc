"""The Ranger optimizer for PyTorch: one symbolic spec, fused by Inductor."""

from ranger_compiled import functional
from ranger_compiled.explain.mlir import export_mlir
from ranger_compiled.kernels.cache import CompileError
from ranger_compiled.optimizer.ranger import Ranger
from ranger_compiled.optimizer.ranger21 import Ranger21
from ranger_compiled.runtime.engine import EagerFallbackWarning

__all__ = [
    "CompileError",
    "EagerFallbackWarning",
    "Ranger",
    "Ranger21",
    "export_mlir",
    "functional",
]
