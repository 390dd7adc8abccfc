"""The update as sympy equations, and the functions that are lowered from them."""

from ranger_compiled.ir import spec
from ranger_compiled.ir.reductions import Model, Param, Row
from ranger_compiled.ir.rule import Rule

__all__ = ["Model", "Param", "Row", "Rule", "spec"]
