"""Translate a PTX module into one C function that advances a thread to its next stop."""

from tests.gpu_simulation import formulas, ptx
from tests.gpu_simulation.operands import Operand, bits, constant, is_float
from tests.gpu_simulation.ptx import Instruction, elements

_DIRECTED_ROUNDING = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}


def to_c(text: str) -> str:
    functions = sorted(ptx.parse(text), key=lambda function: not function.is_kernel)
    # The kernel's parameters come first, as that is where the runtime puts the arguments.
    slots = {}
    for function in functions:
        for name in [*function.parameters, *function.results, *function.variables, "_", "caller"]:
            slots.setdefault((function.name, name), len(slots))
    lines = [
        f"#define REGISTERS {len(slots)}",
        f"#define PARAMETERS {len(functions[0].parameters)}",
        '#include "runtime.h"',
        "static enum Stop advance(Thread *thread) {",
        "register Register *r = thread->registers;",
        "if (thread->resume) goto *thread->resume;",
    ]
    for function in functions:
        translator = _Translator(function, functions, slots)
        lines.append(f"enter_{function.name}:;")
        lines += [translator.statement(instruction) for instruction in function.instructions]
    return "\n".join([*lines, "}"])


class _Translator:
    def __init__(self, function: ptx.Function, functions: list[ptx.Function], slots: dict):
        self.function = function
        self.functions = {other.name: other for other in functions}
        self.slots = slots

    def statement(self, instruction: Instruction) -> str:
        try:
            code = self.unguarded(instruction)
        except NotImplementedError as error:
            raise NotImplementedError(f"Cannot simulate `{instruction.text}`: {error}") from None
        for flag in instruction.flags & _DIRECTED_ROUNDING.keys():
            code = f"fesetround({_DIRECTED_ROUNDING[flag]}); {code} fesetround(FE_TONEAREST);"
        condition = ""
        if guard := instruction.guard:
            negation = "!" if guard.startswith("!") else ""
            condition = f"if ({negation}{self.operand(guard.lstrip('!'), 'pred')})"
        labels = "".join(f"{label}: " for label in instruction.labels)
        return f"{labels}{condition} {{ {code} }}"

    def unguarded(self, instruction: Instruction) -> str:
        operands = instruction.operands
        match instruction.name:
            case "createpolicy.fractional":
                return ""
            case "bra":
                return f"goto {operands[0]};"
            case "call" if len(operands) == 3 and operands[1] in self.functions:
                return self.call(*operands)
            case "ret" if self.function.is_kernel:
                return "thread->resume = 0; return FINISHED;"
            case "ret":
                return f"goto *{self.register('caller')}.label;"
            case "ld.param" | "st.param" if "+" not in instruction.text.replace("+0]", "]"):
                return self.copy(elements(operands[0])[0], elements(operands[1])[0])
            case "ld.global" | "ld.shared" | "st.global" | "st.shared":
                return self.access_memory(instruction)
            case "ldmatrix.shared" | "stmatrix.shared":
                return self.access_matrices(instruction)
            case "bar" | "barrier" if operands == ["0"]:
                return "WAIT(FOR_BLOCK);"
            case "bar.warp":
                return "WAIT(FOR_WARP);"
            case "shfl.bfly" | "shfl.idx" if operands[3] in ("31", "0x1f"):
                return self.shuffle(instruction)
            case "redux.add" | "redux.min" | "redux.max" | "redux.and" | "redux.or" | "redux.xor":
                return self.reduce_warp(instruction)
            case "mov" if "{" in instruction.text:
                return self.pack_or_unpack(instruction)
            case "cvt" if instruction.types[0].endswith("x2"):
                return self.convert_pair(instruction)
        return self.compute(instruction)

    def register(self, name: str) -> str:
        slot = self.slots.get((self.function.name, name))
        return constant(name) if slot is None else f"r[{slot}]"

    def operand(self, name: str, type: str, part: int = 0, flush: bool = False) -> Operand:
        return Operand(self.register(name), type, part, flush)

    def address(self, operand: str) -> str:
        return " + ".join(f"{self.operand(term, 'u64')}" for term in elements(operand))

    def copy(self, target: str, source: str) -> str:
        return f"{self.register(target)} = {self.register(source)};"

    def call(self, results: str, name: str, arguments: str) -> str:
        """Nothing recurses, so a function keeps its variables in fixed slots, with no stack."""
        callee = self.functions[name]
        code = "__label__ back;"
        for parameter, argument in zip(callee.parameters, elements(arguments), strict=True):
            code += f"r[{self.slots[name, parameter]}] = {self.register(argument)};"
        code += f"r[{self.slots[name, 'caller']}].label = &&back; goto enter_{name}; back:;"
        for target, result in zip(elements(results), callee.results, strict=True):
            code += f"{self.register(target)} = r[{self.slots[name, result]}];"
        return code

    def access_memory(self, instruction: Instruction) -> str:
        action, space = instruction.name.split(".")
        first, second = instruction.operands[:2]
        values, address = (first, second) if action == "ld" else (second, first)
        type = instruction.types[0].replace("f", "u")
        size = len(elements(values)) * bits(type) // 8
        code = f"{type} *memory = {space.upper()}({self.address(address)}, {size});"
        for i, name in enumerate(elements(values)):
            if action == "ld":
                code += self.operand(name, "u64").assign(f"memory[{i}]")
            else:
                code += f"memory[{i}] = {self.operand(name, type)};"
        return code

    def access_matrices(self, instruction: Instruction) -> str:
        is_load = instruction.name == "ldmatrix.shared"
        values, address = instruction.operands if is_load else reversed(instruction.operands)
        transposed = int("trans" in instruction.flags)
        code = f"OFFER({self.address(address)});"
        for matrix, name in enumerate(elements(values)):
            for part in (0, 1):
                memory = f"*(u16 *)SHARED(matrix_cell({matrix}, LANE, {part}, {transposed}), 2)"
                value = self.operand(name, "u16", part)
                code += value.assign(memory) if is_load else f"{memory} = {value};"
        return code

    def shuffle(self, instruction: Instruction) -> str:
        target, value, lane = (self.operand(name, "u32") for name in instruction.operands[:3])
        source = f"LANE ^ {lane}" if instruction.name == "shfl.bfly" else f"{lane}"
        return f"OFFER({value});" + target.assign(f"offers[({source}) % 32].u32[0]")

    def reduce_warp(self, instruction: Instruction) -> str:
        (type,) = instruction.types
        total, value = (self.operand(name, type) for name in instruction.operands[:2])
        formula = formulas.INTEGER[instruction.name.removeprefix("redux.")]
        start = total.assign(f"offers[0].{type}[0]")
        step = total.assign(formula.format(total, f"offers[i].{type}[0]"))
        return f"OFFER({value}); {start} for (int i = 1; i < 32; i++) {step}"

    def pack_or_unpack(self, instruction: Instruction) -> str:
        targets, sources = map(elements, instruction.operands)
        count = max(len(targets), len(sources))
        type = f"u{bits(instruction.types[0]) // count}"

        def part(names: list[str], i: int) -> Operand:
            if len(names) == 1:
                return self.operand(names[0], type, i)
            return self.operand(names[i], type)

        return "".join(part(targets, i).assign(f"{part(sources, i)}") for i in range(count))

    def convert_pair(self, instruction: Instruction) -> str:
        target, high, low = instruction.operands
        type = instruction.types[0].removesuffix("x2")
        # The target may be one of the sources, so both are read first.
        code = f"f32 high = {self.operand(high, 'f32')}, low = {self.operand(low, 'f32')};"
        code += self.operand(target, type, 0).assign("low")
        return code + self.operand(target, type, 1).assign("high")

    def compute(self, instruction: Instruction) -> str:
        type = instruction.types[-1] if instruction.types else ""
        table = formulas.FLOAT if is_float(type) else formulas.INTEGER
        if instruction.name not in table:
            raise NotImplementedError("unknown instruction")
        parts = (0, 1) if type.endswith("x2") else (0,)
        return "".join(self.compute_part(instruction, table, part) for part in parts)

    def compute_part(self, instruction: Instruction, table: dict[str, str], part: int) -> str:
        target, *sources = instruction.operands
        target_type = instruction.types[0].removesuffix("x2")
        type = instruction.types[-1].removesuffix("x2")
        flush = "ftz" in instruction.flags
        sources = [self.operand(name, type, part, flush) for name in sources]
        value = table[instruction.name].format(*sources, bits=bits(type), signed=int("s" in type))
        if instruction.name.startswith("setp"):
            return self.operand(elements(target)[part], "pred").assign(value)
        if instruction.name.endswith("wide"):
            target_type = "u64"
        elif instruction.name.startswith("cvt") and not is_float(target_type):
            if is_float(type):
                value = f"saturate({value}, {bits(target_type)}, {int('s' in target_type)})"
            # The register may be wider than the type, and then takes the extended value.
            value, target_type = f"({target_type})({value})", "u64"
        return self.operand(target, target_type, part, flush).assign(value)
