"""The difference between two programs, as text."""

import difflib

from fshard.plan.ir.graph import Op, Program, Start, Value, Wait
from fshard.plan.ir.verify import name


def diff(before: Program, after: Program, names: dict[Value, str]) -> str:
    """`names` grows, so that a value keeps its name from one diff to the next."""

    def line(op: Op) -> str:
        outs, reads = (
            ", ".join(names.setdefault(v, f"v{len(names)}") for v in values)
            for values in (op.outs, op.reads)
        )
        half = f"{type(op.target).__name__} " * isinstance(op.target, Start | Wait)
        return f"{outs} = {half}{name(op)} ({reads})".removeprefix(" = ")

    old, new = ([line(op) for op in program.ops] for program in (before, after))
    return "\n".join(list(difflib.unified_diff(old, new, lineterm=""))[2:])
