"""Two programs side by side: whether they run the same operations, and how they differ."""

import dataclasses
import difflib
import enum
import functools
import types
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from fshard.core.mesh import Mesh
from fshard.plan.ir.graph import Op, Program, Start, Value, Wait
from fshard.plan.ir.verify import name
from fshard.utils.torch_compat import OpOverload

# Whether two recordings of one function ran the same operations.


_PLAIN = (bool, int, float, complex, str, bytes, types.NoneType, torch.dtype, torch.device)
_BY_IDENTITY = (OpOverload, Mesh, enum.Enum, type, types.BuiltinFunctionType, torch.memory_format)

Opaque = Callable[[Any], Hashable]
"""What to compare of an object that cannot be opened: `id` to be safe, `type` to be lenient."""


def first_difference(a: Program, b: Program, opaque: Opaque) -> tuple[Op, Op] | None:
    """The first operations that differ, if the inputs of the two are paired in order."""
    pairs = zip(a.ops, b.ops, _forms(a, opaque), _forms(b, opaque), strict=False)
    for ours, theirs, one, other in pairs:
        if one != other:
            return ours, theirs
        if isinstance(ours.target, Program) and isinstance(theirs.target, Program):  # noqa: SIM102
            if found := first_difference(ours.target, theirs.target, opaque):
                return found
    return None


def _forms(program: Program, opaque: Opaque) -> Iterator[object]:
    names: dict[Value, object] = {v: (i, _outline(v)) for i, v in enumerate(program.inputs)}
    scopes = {0: 0}
    for op in program.ops:
        names.update({v: (len(names) + i, _outline(v)) for i, v in enumerate(op.outs)})
        target = Program if isinstance(op.target, Program) else op.target
        scope = scopes.setdefault(op.remat_scope, len(scopes))
        traits = op.writes, op.base, op.backward, scope, op.saved
        yield form((target, op.call), opaque), [names[v] for v in (*op.reads, *op.outs)], traits


def _outline(v: Value) -> object:
    return v.shape, v.stride, v.dtype, v.device, v.offload, v.symbolic


def form(x: Any, opaque: Opaque, within: frozenset[int] = frozenset()) -> object:
    """Equal for operators, arguments and closures that act alike."""
    if isinstance(x, _PLAIN):
        return type(x), repr(x)
    if isinstance(x, _BY_IDENTITY):
        return x
    if id(x) in within or (parts := _parts(x)) is None:
        return opaque(x)
    return type(x), [form(part, opaque, within | {id(x)}) for part in parts]


def _parts(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return x
    if isinstance(x, Mapping):
        return list(x.items())
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, types.FunctionType):
        cells = [cell.cell_contents for cell in x.__closure__ or () if cell != types.CellType()]
        return x.__code__.co_code, repr(x.__code__.co_consts), x.__defaults__, cells
    if dataclasses.is_dataclass(x):
        return [getattr(x, field.name) for field in dataclasses.fields(x)]
    return None


# The difference between two programs, as text.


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
