"""Break each operator, constant and condition of the spec in turn. Every break must fail a test."""

import ast
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SPEC = "ranger_compiled/ir/spec.py"
STAGES = {"SCHEDULE", "ROW_SUM", "ROW_MEAN", "UPDATE"}
OPERATORS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.Pow: ast.Mult,
}
OPERATORS |= {ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd, ast.GtE: ast.Gt, ast.Gt: ast.GtE}
TESTS = "tests/ir/test_spec.py", "tests/ir/test_lower.py"
TESTS += "tests/optimizer/test_maths.py", "-k", "not compiled"


def broken(node):
    """Return a wrong version of `node`, if there is a rule for it."""
    match node:
        case ast.BinOp(left, op, right):
            return ast.BinOp(left, OPERATORS[type(op)](), right)
        case ast.Compare(left, [op], right):
            return ast.Compare(left, [OPERATORS[type(op)]()], right)
        case ast.UnaryOp(_, operand) | ast.Call(ast.Name("sqrt"), [operand]):
            return operand
        case ast.Constant(value) if type(value) is int:
            return ast.Constant(value + 1)
        case ast.Tuple([value, condition]) if not isinstance(condition, ast.Constant):
            return ast.Tuple([value, ast.UnaryOp(ast.Invert(), condition)])


def mutants(source):
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) in STAGES:
            for node in ast.walk(statement.value):
                if wrong := broken(node):
                    lines = source.encode().splitlines(keepends=True)
                    start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
                    end = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
                    text = (
                        source.encode()[:start]
                        + f"({ast.unparse(wrong)})".encode()
                        + source.encode()[end:]
                    )
                    yield f"line {node.lineno}: {ast.unparse(node)} -> {ast.unparse(wrong)}", text


def main():
    with tempfile.TemporaryDirectory() as folder:
        for name in ("ranger_compiled", "tests"):
            shutil.copytree(
                ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(ROOT / "pyproject.toml", folder)

        def passes():
            command = [sys.executable, "-B", "-m", "pytest", "-xq", *TESTS]
            environment = {**os.environ, "PYTHONPATH": folder}
            return not subprocess.run(
                command, cwd=folder, env=environment, capture_output=True
            ).returncode

        if not passes():
            sys.exit("The tests fail on the unbroken spec.")
        survived = []
        for name, text in mutants((ROOT / SPEC).read_text("utf-8")):
            Path(folder, SPEC).write_bytes(text)
            survived.append(passes())
            print("SURVIVED" if survived[-1] else "caught  ", name, flush=True)
    print(f"{survived.count(False)} of {len(survived)} breaks were caught.")
    sys.exit(any(survived))


if __name__ == "__main__":
    main()
