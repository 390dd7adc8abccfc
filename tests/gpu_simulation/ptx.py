"""Parse PTX, NVIDIA's assembly language, into functions and instructions."""

import re
from typing import NamedTuple

_TYPE = re.compile(r"pred|[bsuf](8|16|32|64)|(f16|bf16|s16|u16)(x2)?")
_FLAG = re.compile(r"r[nzmp]|ftz|trans")
# These suffixes are hints, or repeat what the operands say.
_IGNORED = re.compile(r"approx|uni|sync|aligned|cta|m8n8|[vx][124]|L[12]::\w+|nc|c[agsv]|w[bt]")
_FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s+(\((?P<result>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"\((?P<parameters>[^)]*)\)[^;{]*\{(?P<body>.*?)(?=\.(entry|func|visible|section)\b|\Z)",
    re.DOTALL,
)


class Instruction(NamedTuple):
    """`@%p1 div.full.ftz.f32 a, b, c` has guard %p1, name div.full, flag ftz and type f32."""

    text: str
    labels: list[str]
    guard: str | None
    name: str
    flags: set[str]
    types: list[str]
    operands: list[str]


class Function(NamedTuple):
    name: str
    is_kernel: bool
    parameters: list[str]
    results: list[str]
    variables: list[str]
    instructions: list[Instruction]


def parse(ptx: str) -> list[Function]:
    ptx = re.sub(r"//.*|\.(loc|file)\s.*", "", ptx)
    return [_function(match) for match in _FUNCTION.finditer(ptx)]


def elements(operand: str) -> list[str]:
    """Split `{a, b}`, `(a, b)`, `[a + b]` or `a|b`."""
    return re.findall(r"[^\s,+|(){}\[\]]+", operand)


def _function(match: re.Match) -> Function:
    body = re.sub(r"\.(reg|param|pragma)\s[^;]*;", "", match["body"])
    statements = body.split(";")[:-1]
    return Function(
        name=match["name"],
        is_kernel=match["kind"] == "entry",
        parameters=_declared_names(match["parameters"]),
        results=_declared_names(match["result"] or ""),
        variables=_declared_names(",".join(re.findall(r"\.(?:reg|param)\s[^;]*", match["body"]))),
        instructions=[_instruction(statement) for statement in statements],
    )


def _declared_names(declarations: str) -> list[str]:
    """`.reg .b32 %r<2>, .param .b64 x` declares %r0, %r1 and x."""
    names = []
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?\s*(?:,|\Z)", declarations):
        names += [f"{name}{i}" for i in range(int(count))] if count else [name]
    return names


def _instruction(statement: str) -> Instruction:
    labels, text = re.fullmatch(r"((?:[\s{}]|\$\w+:)*)(.*)", statement, re.DOTALL).groups()
    text = " ".join(text.split())
    guard, opcode, operands = re.fullmatch(r"(?:@(\S+) )?(\S+)(.*)", text).groups()
    name, flags, types = [], set(), []
    for part in opcode.replace("::cta", "").split("."):
        if _TYPE.fullmatch(part):
            types.append(re.sub(r"^b(?=\d)", "u", part))
        elif _FLAG.fullmatch(part):
            flags.add(part)
        elif not _IGNORED.fullmatch(part):
            name.append(part)
    operands = re.findall(r"\{.*?\}|\(.*?\)|\[.*?\]|[^\s,]+", operands)
    labels = re.findall(r"\$\w+", labels)
    return Instruction(text, labels, guard, ".".join(name), flags, types, operands)
