"""The update as sympy equations, and the functions that are lowered from them."""

from ranger_compiled.ir import ranger21, spec
from ranger_compiled.ir.reductions import Model, Param, Row
from ranger_compiled.ir.rule import Rule

__all__ = ["Model", "Param", "Row", "Rule", "ranger21", "spec"]
