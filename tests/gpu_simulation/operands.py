"""Read and write PTX operands in C, where each is a `Register` of runtime.h."""

import re
from typing import NamedTuple

_SPECIAL = {"%tid.x": "thread->id", "%laneid": "LANE", "global_smem": "0"}
_SPECIAL |= {f"%ctaid.{axis}": f"block[{i}]" for i, axis in enumerate("xyz")}
_SPECIAL |= {f"%nctaid.{axis}": f"grid[{i}]" for i, axis in enumerate("xyz")}


def is_float(type: str) -> bool:
    return "f" in type


def bits(type: str) -> int:
    return 1 if type == "pred" else int(type.lstrip("bfsu"))


def constant(operand: str) -> str:
    """Return a register that holds a number, or a special value such as the thread's index."""
    if operand in _SPECIAL:
        value = _SPECIAL[operand]
    elif re.fullmatch(r"0[fd][0-9A-F]+", operand):
        value = f"0x{operand[2:]}ull"
    elif re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", operand):
        value = f"{operand.removesuffix('U')}ull"
    else:
        raise NotImplementedError(f"unknown operand {operand}")
    return f"CONSTANT({value})"


class Operand(NamedTuple):
    """A register seen as one type. `part` picks a value when it holds several, lowest first."""

    register: str
    type: str
    part: int = 0
    flushes_subnormals: bool = False

    def __format__(self, other_type: str) -> str:
        """Return the C that reads the operand."""
        type = other_type or self.type
        if type == "pred":
            return f"({self.register}.u8[0] & 1)"
        value = f"{self.register}.{type}[{self.part}]"
        if type in ("f16", "bf16"):
            return f"from_{type}({value})"
        return self._flushed(value)

    def assign(self, value: str) -> str:
        if self.type == "pred":
            return f"{self.register}.u8[0] = {value};"
        if self.type in ("f16", "bf16"):
            value = f"to_{self.type}({value})"
        return f"{self.register}.{self.type}[{self.part}] = {self._flushed(value)};"

    def _flushed(self, value: str) -> str:
        return f"flush({value})" if self.flushes_subnormals and self.type == "f32" else value
