"""Turns writes to an intermediate, such as `logits /= temperature`, into pure operations.

A write through a view gives a new view, and from that a new base. Other views are then taken again.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import Any

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir import branches
from fshard.plan.ir.aten_ops import (
    arguments,
    calling,
    dim_order,
    is_dense,
    named_arguments,
    viewing,
)
from fshard.plan.ir.graph import Op, Value
from fshard.plan.passes.tiling.rules import PRODUCTS, RESHAPES, SPLITS, is_pointwise, kind
from fshard.utils import torch_compat
from fshard.utils.torch_compat import OpOverload

aten = torch.ops.aten

_VIEWS = RESHAPES | SPLITS | {"t", "transpose", "permute", "expand"}
_SCATTERS = {"slice": aten.slice_scatter.default, "select": aten.select_scatter.default}
_PURE_TWINS = {aten.pow_.Scalar: aten.pow.Tensor_Scalar, aten.pow_.Tensor: aten.pow.Tensor_Tensor}
_KEEP_DTYPE = (
    "copy",
    "fill",
    "zero",
    "masked_fill",
    "scatter",
    "scatter_add",
    "index_fill",
    "index_put",
)
_LOGICAL = tuple(f"{x}_{y}" for x in ("logical", "bitwise") for y in ("and", "or", "xor", "not"))
_CHANGE_DTYPE = ("eq", "ne", "lt", "le", "gt", "ge", "float_power", *_LOGICAL)


class WithoutWrites:
    """Rewrites `ops` one by one, in order. A storage loses all its writes or none.

    With `only`, that is one which is written at one of those positions.
    """

    def __init__(self, ops: Sequence[Op], flow: Flow, only: Container[int] | None) -> None:
        self._ops, self._flow = ops, flow
        writers, self._views = defaultdict(list), defaultdict[Value, list[Value]](list)
        for i, op in enumerate(ops):
            for root in map(flow.root, op.written):
                writers[root].append(i)
            for value in op.outs:
                self._views[flow.root(value)].append(value)
        gated = branches.cases(ops)
        self._roots = set[Value]()
        for root, places in writers.items():
            wanted = only is None or any(i in only for i in places)
            branched = any(v in gated for i in places for v in ops[i].reads)
            if wanted and not branched and self._can_rewrite(root, [ops[i] for i in places]):
                self._roots.add(root)
        self._now: dict[Value, Value | None] = {}
        """What stands for a value since the last write. `None` if it is to be taken again."""

    def _can_rewrite(self, root: Value, writers: Sequence[Op]) -> bool:
        if (
            root not in self._flow.made
            or not self._maker(root).aten
            or not root.shape
            or root.offload
        ):
            return False
        views = (self._maker(value) for value in self._views[root] if value is not root)
        can_repeat = all(kind(view) in _VIEWS for view in views)
        return can_repeat and all(_pure(op) and self._can_undo(op.reads[0]) for op in writers)

    def _can_undo(self, value: Value) -> bool:
        """Whether a new base can be made from a new `value`."""
        view = self._maker(value)
        if view.base is None:
            return True
        base = view.reads[0]
        reshapes = kind(view) in RESHAPES and base.dtype == value.dtype
        known = kind(view) in _SCATTERS or (reshapes and self._size(base) is not None)
        return known and self._can_undo(base)

    def _maker(self, value: Value) -> Op:
        return self._ops[self._flow.made[value]]

    def _size(self, value: Value) -> Sequence[Any] | None:
        """The argument that reshapes a tensor as `value` is, if it is known for each call."""
        maker = self._maker(value)
        if not value.symbolic:
            return value.shape
        if kind(maker) in ("view", "_unsafe_view", "new_empty_strided"):
            return list(named_arguments(maker)["size"])
        is_matrix = kind(maker) in PRODUCTS and len(value.shape) == 2
        return [-1, value.shape[1]] if is_matrix and not maker.reads[-1].symbolic else None

    def rewritten(self, at: int) -> list[Op]:
        """What replaces the operation at the next position."""
        op, new = self._ops[at], list[Op]()
        current = op.reading({v: self._current(v, new) for v in op.reads if v in self._now})
        if not op.writes or self._flow.root(op.reads[0]) not in self._roots:
            return [*new, current]
        pure, value = _pure(current), op.reads[0]
        assert pure is not None
        new.append(pure)
        changed = {value: pure.outs[0]}
        while (view := self._maker(value)).base is not None:
            part, value = changed[value], view.reads[0]
            whole = changed[value] = _fresh(value)
            if kind(view) in RESHAPES:
                new.append(viewing(op, aten.reshape.default, [part, self._size(value)], whole))
            else:
                args = [self._current(value, new), part, *arguments(view)[1:]]
                new.append(calling(op, _SCATTERS[kind(view)], args, whole))
        older = (v for v in self._views[value] if self._flow.made[v] < at)
        self._now.update(dict.fromkeys(older) | changed)
        return new

    def _current(self, value: Value, new: list[Op]) -> Value:
        if self._now.get(value, value) is None:
            view = self._maker(value)
            base, outs = self._current(view.reads[0], new), tuple(v.twin() for v in view.outs)
            new.append(view.reading({view.reads[0]: base})._replace(outs=outs))
            self._now.update(zip(view.outs, outs, strict=True))
        return self._now.get(value) or value


def _fresh(value: Value) -> Value:
    """A value like this one, with no gaps."""
    if is_dense(value.shape, value.stride, dim_order(value.stride)):
        return value.twin()
    assert value.dtype is not None
    stride = Value.dense(value.shape, value.dtype, value.device).stride
    return Value(value.shape, stride, value.dtype, value.device, symbolic=value.symbolic)


def _pure(op: Op) -> Op | None:
    """The operation that gives what `op` writes to its first operand."""
    if not op.aten or op.call is None or op.writes != (0,) or op.impure or op.outs:
        return None
    value, name = op.reads[0], kind(op).removesuffix("_")
    forms = [(v.shape, v.dtype, v.device, v.offload) for v in op.reads]
    if name == "copy" and forms[1:] == forms[:1]:
        return calling(op, aten.clone.default, op.reads[1:], _fresh(value))
    target = _PURE_TWINS.get(op.aten) or _twin(op.aten, name)
    if target is None or value.dtype is None:
        return None
    call = op.call._replace(unpack="{}")
    pure = op._replace(target=target, outs=(_fresh(value),), call=call, writes=())
    if name in _KEEP_DTYPE or (name in _LOGICAL and all(v.dtype == torch.bool for v in op.reads)):
        return pure
    dtypes = (v.dtype for v in op.reads if v.dtype and v.shape)
    widens = any(torch.promote_types(value.dtype, dtype) != value.dtype for dtype in dtypes)
    arithmetic = value.dtype.is_floating_point and bool(value.shape) and is_pointwise(pure)
    return pure if arithmetic and not widens and name not in _CHANGE_DTYPE else None


def in_place_twin(target: OpOverload) -> OpOverload | None:
    known = {pure: twin for twin, pure in _PURE_TWINS.items()}
    return known.get(target) or _twin(target, f"{target.__name__.partition('.')[0]}_")


def _twin(target: OpOverload, name: str) -> OpOverload | None:
    """The overload of another operator that has the same name and parameters."""
    found = getattr(getattr(aten, name, None), target.__name__.partition(".")[2], None)
    if found is None:
        return None
    ours, theirs = ([name for name, _ in torch_compat.parameters(x)] for x in (target, found))
    return found if ours == theirs else None
