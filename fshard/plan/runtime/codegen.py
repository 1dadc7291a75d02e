"""Operations as lines of Python, which run with no interpreter in between."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import dim_order, is_dense, is_permuted
from fshard.plan.ir.branches import SKIPPED
from fshard.plan.ir.graph import FREE, RETURN, Op, Ref, Value
from fshard.utils import torch_compat

aten = torch.ops.aten

# torch's Python bindings parse their arguments in half the time of an operator overload. These take
# the same arguments as the overload, and are most of a transformer's operations.
_BINDINGS = {
    aten.view.default: Tensor.view,
    aten._unsafe_view.default: Tensor.view,
    aten.t.default: Tensor.t,
    aten.transpose.int: Tensor.transpose,
    aten.expand.default: Tensor.expand,
    aten.unsqueeze.default: Tensor.unsqueeze,
    aten.mm.default: Tensor.mm,
    aten.neg.default: Tensor.neg,
    aten.add.Tensor: Tensor.add,
    aten.sub.Tensor: Tensor.sub,
    aten.mul.Tensor: Tensor.mul,
    aten.cat.default: torch.cat,
}


def _quickest(op: Op) -> Any:
    assert op.call is not None
    # Python numbers may stand where an overload's schema has a tensor, but not for `self`.
    on_tensor = op.call.args and isinstance(op.call.args[0], Ref | list)
    if op.target in _BINDINGS and on_tensor and op.reads[0].dtype is not None:
        return _BINDINGS[op.target]
    return torch_compat.kernel(op.target)


class Source:
    """Names values and objects as it meets them. `scope` holds the objects."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}
        self._names: dict[Value, str] = {}
        self._objects: dict[int, str] = {}

    def names(self, values: Iterable[Value]) -> list[str]:
        names = self._names
        return [names.get(v) or names.setdefault(v, f"v{len(names)}") for v in values]

    def constant(self, x: object) -> str:
        if id(x) not in self._objects:
            name = self._objects[id(x)] = f"c{len(self._objects)}"
            self.scope[name] = x
        return self._objects[id(x)]

    def line(self, op: Op, guard: Value | None = None, *, bare: bool = True) -> str:
        """One statement, which is skipped if `guard` was.

        Unless `bare`, operators keep the wrappers that torch.compile knows.
        """
        reads, outs = self.names(op.reads), self.names(op.outs)
        if op.target is FREE:
            return f"del {', '.join(reads)}"
        if op.target is RETURN:
            return f"return [{', '.join(reads)}]"
        if op.call is None:
            call = f"{self.constant(op.target)}({', '.join(reads)})"
            return f"[{', '.join(outs)}] = {call}" if outs else call
        words = [self._argument(x, reads) for x in op.call.args]
        words += [f"{name}={self._argument(x, reads)}" for name, x in op.call.kwargs.items()]
        target = self.constant(_quickest(op) if bare else op.target)
        call = f"{target}({', '.join(words)})"
        if guard is not None:
            skipped, (name,) = self.constant(SKIPPED), self.names([guard])
            nothing = op.call.unpack.replace("_", "None").replace("{}", skipped)
            call = f"{nothing} if {name} is {skipped} else {call}"
        if not outs:
            return call
        assignment = f"{op.call.unpack.format(*outs)} = {call}"
        # One of several results may be None, and one in a branch may have been skipped.
        is_tensor = op.call.unpack == "{}" and guard is None
        checks = (self._restriding(v, is_tensor) for v in in_doubt(op, compiled=not bare))
        return "; ".join([assignment, *(["del _"] if "_" in op.call.unpack else []), *checks])

    def function(self, inputs: Sequence[Value], lines: Iterable[str]) -> str:
        """The text of a function `run`."""
        return "\n ".join([f"def run({', '.join(self.names(inputs))}):", *lines])

    def reporting(self, inputs: Sequence[Value], lines: Iterable[str]) -> str:
        """A `run(failed, *inputs)` that tells `failed` of an error, its step and the variables."""
        head = f"def run(failed, {', '.join(self.names(inputs))}):\n step = 0\n try:"
        body = "".join(f"\n  step = {i}; {line}" for i, line in enumerate(lines))
        return f"{head}{body}\n except BaseException as e:\n  failed(e, step, locals())\n  raise"

    def define(self, text: str) -> Any:
        exec(compile(text, "<fshard plan>", "exec"), self.scope)
        return self.scope.pop("run")

    def _restriding(self, value: Value, is_tensor: bool) -> str:
        """Gives `value` the strides that it was recorded with. The usual case is quick."""
        (name,), shape, stride = self.names([value]), tuple(value.shape), tuple(value.stride)
        if is_dense(shape, stride, range(len(shape))):
            holds = f"{name}.is_contiguous()"
        elif value.symbolic:
            holds = f"{name}.permute({dim_order(stride)}).is_contiguous()"
        else:
            holds = f"{name}.stride() == {stride}"
        holds = holds if is_tensor else f"isinstance({name}, {self.constant(Tensor)}) and {holds}"
        otherwise = f"{self.constant(restrided)}({name}, {shape}, {stride})"
        return f"{name} = {name} if {holds} else {otherwise}"

    def _argument(self, x: Any, reads: Sequence[str]) -> str:
        if isinstance(x, Ref):
            return reads[x.place]
        if isinstance(x, list | tuple):
            return f"[{', '.join([self._argument(member, reads) for member in x])}]"
        if x is None or type(x) in (bool, int, str) or (type(x) is float and math.isfinite(x)):
            return repr(x)
        return self.constant(x)


# Keeps each tensor in memory as it was recorded, which a kernel may rely on.
#
# A recording leaves out the `contiguous` before attention if the fake operand already is. Yet a
# real
# kernel's result can have other strides than its fake one, and an argument can be a conjugate view,
# which its fake is not.


_MAY_COPY: dict[object, Callable[..., Tensor]] = {
    aten.view.default: Tensor.reshape,
    aten._unsafe_view.default: Tensor.reshape,
    aten.view_as_real.default: lambda x: torch.view_as_real(x.resolve_conj()),
}


def tolerant(flow: Flow) -> Callable[[Op], Op]:
    """Lets a view copy if it must, where no write could tell."""

    def lowered(op: Op) -> Op:
        if op.target in _MAY_COPY and not flow.is_written(op.outs[0], flow.made[op.outs[0]]):
            return op._replace(target=_MAY_COPY[op.target])
        return op

    return lowered


def in_doubt(op: Op, *, compiled: bool) -> list[Value]:
    """The results of `op` whose strides only a fake kernel vouches for.

    A compiler gives results the strides of its own fakes, which differ from the recording's only
    for permuted operands.
    """
    if not isinstance(op.target, torch_compat.OpOverload) or op.base is not None:
        return []
    if compiled and not any(is_permuted(v.shape, v.stride) for v in op.reads):
        return []
    if _is_plainly_contiguous(op):
        return []
    return [v for v in op.outs if len(v.shape) > bool(op.aten) and 0 not in v.shape]


def _is_plainly_contiguous(op: Op) -> bool:
    """Most of a step needs no check: a product, or elementwise work on contiguous operands."""
    if op.target is aten.mm.default:
        values = op.outs
    elif op.aten and (torch.Tag.pointwise in op.aten.tags or op.target is aten._to_copy.default):
        values = (*op.reads, *op.outs)
    else:
        return False
    return all(is_dense(v.shape, v.stride, range(len(v.shape))) for v in values)


def restrided(x: Any, shape: tuple[int, ...], stride: tuple[int, ...]) -> Any:
    """`x`, or a copy, laid out as a tensor of that `shape` and `stride`. Its sizes may differ."""
    if not isinstance(x, Tensor) or x.ndim != len(shape):
        return x
    if is_dense(shape, stride, order := dim_order(stride)):
        if (y := x.permute(order)).is_contiguous():
            return x
        return y.contiguous().permute([order.index(dim) for dim in range(len(order))])
    if x.shape != shape or x.stride() == stride or 0 in stride:
        return x
    return x.new_empty_strided(shape, stride).copy_(x)
