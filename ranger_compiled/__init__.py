"""The Ranger optimizer for PyTorch: one symbolic spec, fused by Inductor."""

from ranger_compiled import functional
from ranger_compiled.engine.cache import CompileError
from ranger_compiled.engine.runner import EagerFallbackWarning
from ranger_compiled.explain.mlir import export_mlir
from ranger_compiled.optimizer.ranger import Ranger

__all__ = ["CompileError", "EagerFallbackWarning", "Ranger", "export_mlir", "functional"]
