"""Turns the recorded operators that build an attention mask into a formula of per-token vectors.

It walks back from the mask through all that is as large as the mask. A view of such a tensor
becomes the same view of each vector. Where it can go no further, a boolean matrix stays as a leaf.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.attention.formula import Apply, Formula, Leaf, is_matrix
from fshard.plan.ir.aten_ops import arguments
from fshard.plan.ir.graph import Op, Program, Ref, Value
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.symbolic_shapes import same_shape

aten = torch.ops.aten

_Tree = Tensor | Apply
"""A formula that has the fake tensors themselves for leaves."""

_DEEPEST = 48
_MOST_LEAVES = 64

_FILLED_WITH = {"ones": 1, "zeros": 0, "empty": 0}
_SAME_VALUES = ("expand", "alias", "detach", "clone")
_RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze")
_TRANSPOSES = ("t", "transpose", "permute")
_OTHERS = ("tril", "triu", "_to_copy", "repeat", "slice", "select")
"""With the three above, the operators that `_rearranged` follows."""
_ALSO_ELEMENTWISE = ("masked_fill", "masked_fill_", "copy_", "fill_", "zero_")


def formula_of(
    graph: GraphBuilder, mask: Tensor, dtype: torch.dtype
) -> tuple[Formula, list[Tensor]] | None:
    """The formula of `mask` as a `dtype`, and its leaves. `None` if it needs a matrix of floats.

    The leaves are copies, since the function may write to their sources before backward.
    """
    value, (ops, flow) = graph.value(mask), _recorded(graph)
    tree = _Walk(graph, ops, flow).tree(value, len(ops), _DEEPEST)
    if tree is None:
        return None
    leaves: list[Tensor] = []

    def numbered(x: Tensor) -> Leaf:
        leaves.append((_with_dims(x, 4).to(mask.device) if x.ndim else x).clone())
        return Leaf(len(leaves) - 1)

    return _mapped(numbered, tree if dtype == mask.dtype else _cast(tree, dtype)), leaves


def constants(graph: GraphBuilder, leaves: Sequence[Tensor]) -> list[Tensor] | None:
    """The values of `leaves` on the host, if all are vectors that are the same in every call."""
    if any(is_matrix(x.shape) for x in leaves):
        return None
    ops, flow = _recorded(graph)
    pending, places = [graph.value(x) for x in leaves], set[int]()
    while pending:
        value = pending.pop()
        if value not in flow.made or value.symbolic or flow.is_written(value):
            return None
        op = ops[flow.made[value]]
        if not op.aten or op.impure or len(op.outs) > 1:
            return None
        if flow.made[value] not in places:
            places.add(flow.made[value])
            pending += op.reads
    known: dict[Value, Tensor] = {}
    for op in (ops[i] for i in sorted(places)):
        known[op.outs[0]] = _run_on_host(op, [known[v] for v in op.reads])
    return [known[graph.value(x)] for x in leaves]


def last_change(graph: GraphBuilder, mask: Tensor) -> int:
    """The position of the last operation that wrote to the storage of `mask`."""
    ops, flow = _recorded(graph)
    return _last_change(flow, flow.root(graph.value(mask)), len(ops))


def _recorded(graph: GraphBuilder) -> tuple[tuple[Op, ...], Flow]:
    ops = (*graph.outer_ops, *graph.ops)
    return ops, Flow(Program((), ops))


class _Walk:
    def __init__(self, graph: GraphBuilder, ops: Sequence[Op], flow: Flow) -> None:
        self._graph, self._ops, self._flow = graph, ops, flow
        self._known: dict[tuple[Value, int], _Tree | None] = {}

    def tree(self, value: Value, at: int, depth: int) -> _Tree | None:
        """What `value` held just before position `at`. Leaves have its dims, or are scalars."""
        if (value, at) not in self._known:
            found = self._opened(value, at, depth - 1) if depth and is_matrix(value.shape) else None
            leaves = list(_leaves(found))
            if not 0 < len(leaves) <= _MOST_LEAVES or not all(map(_may_be_leaf, leaves)):
                found = self._leaf(value, at)
            self._known[value, at] = found
        return self._known[value, at]

    def _leaf(self, value: Value, at: int) -> Tensor | None:
        x = self._graph.original(value)
        if isinstance(x, torch.SymInt):
            return torch.full((), x, dtype=torch.long, device="cpu")  # type: ignore[call-overload,no-any-return]
        if not isinstance(x, Tensor) or self._graph.value(x) is not value:
            return None
        is_intact = not self._flow.is_written(value, at - 1)
        return x.detach() if is_intact and _may_be_leaf(x) else None

    def _opened(self, value: Value, at: int, depth: int) -> _Tree | None:
        """The tree of a matrix, from the operation that last gave it its values."""
        made, changed = self._flow.made.get(value), _last_change(self._flow, value, at)
        if changed >= 0 and list(self._ops[changed].written) == [value]:
            op, at = self._ops[changed], changed
        elif made is not None and self._ops[made].is_view:
            op = self._ops[made]  # It shows later writes to its base, so `at` stays.
        elif made == changed:
            op, at = self._ops[changed], changed
        else:
            return None
        if not op.aten or op.impure or len(op.outs) > 1 or _has_values_by_keyword(op):
            return None
        name, out = op.aten.overloadpacket.__name__.removesuffix("_"), self._graph.original(value)
        numbers = [self._number(x) for x in arguments(op)]
        if (source := _source(name, numbers, out)) is not None:
            return source
        if name in (*_SAME_VALUES, *_RESHAPES, *_TRANSPOSES, *_OTHERS):
            tree = self.tree(op.reads[0], at, depth)
            before = self._graph.original(op.reads[0])
            return None if tree is None else _rearranged(name, tree, numbers[1:], before, out)
        if not _is_elementwise(op):
            return None
        trees = {v: self.tree(v, at, depth) for v in op.reads}
        if any(x is None for x in trees.values()):
            return None
        args = tuple(trees[x] if isinstance(x, Value) else x for x in arguments(op))
        assert op.call is not None
        applied = Apply(op.aten.overloadpacket, args, out.dtype, tuple(op.call.kwargs.items()))
        return _broadcast(applied, out.ndim)

    def _number(self, x: Any) -> Any:
        """An argument, with the symbolic size in place of a value that is one."""
        is_size = isinstance(x, Value) and x.dtype is None
        return self._graph.original(x) if is_size else x


def _may_be_leaf(x: Tensor) -> bool:
    """Of a matrix of numbers, it takes less memory to keep the booleans that are made from it."""
    return x.dtype == torch.bool or not (is_matrix(x.shape) or x.is_complex())


def _last_change(flow: Flow, value: Value, at: int) -> int:
    """The last position before `at` that made `value` or wrote to its storage; else -1."""
    return flow.ready(Op(aten.alias.default, (value,)), at) - 1


def _has_values_by_keyword(op: Op) -> bool:
    return op.call is None or any(isinstance(x, Ref) for x in op.call.kwargs.values())


def _is_elementwise(op: Op) -> bool:
    """torch tags few of the operators that work in place, so this asks of their twins."""
    assert op.aten is not None
    name, _, overload = op.aten.__name__.partition(".")
    twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, op.aten)
    return torch.Tag.pointwise in twin.tags or name in _ALSO_ELEMENTWISE


def _source(name: str, args: Sequence[Any], out: Tensor) -> _Tree | None:
    """The tree of a matrix that is made from no other."""
    name = name.removeprefix("new_").removesuffix("_like")
    if name == "eye":
        return _cast(Apply(aten.eq, _positions(out), torch.bool), out.dtype)
    fill = args[-1] if name == "full" else _FILLED_WITH.get(name)
    return _filled(out, fill) if isinstance(fill, int | float) else None


def _filled(like: Tensor, fill: float) -> Tensor:
    """`like.new_full` would read `like`, and so have it built."""
    return torch.full([1] * like.ndim, fill, dtype=like.dtype, device=like.device)


def _positions(like: Tensor) -> tuple[Tensor, Tensor]:
    """Of each entry, its row and its column."""
    rows, columns = (torch.arange(n, device=like.device) for n in like.shape[-2:])
    return _with_dims(rows[:, None], like.ndim), _with_dims(columns, like.ndim)


def _rearranged(
    name: str, tree: _Tree, args: Sequence[Any], before: Tensor, after: Tensor
) -> _Tree | None:
    """The tree of `after`, which an operator made from `before` and `args`."""
    if name in ("tril", "triu"):
        rows, columns = _positions(after)
        compare = aten.le if name == "tril" else aten.ge
        kept = Apply(compare, (columns, rows + (args[0] if args else 0)), torch.bool)
        return Apply(aten.where, (kept, tree, _filled(after, 0)), after.dtype)
    if name == "_to_copy":
        return tree if before.dtype == after.dtype else _cast(tree, after.dtype)
    if name in _SAME_VALUES or (name == "repeat" and _only_broadcasts(before, after)):
        return _broadcast(tree if before.ndim else _mapped(lambda x: x[None], tree), after.ndim)
    if name in _RESHAPES:
        alike = before.dtype == after.dtype and same_shape(before.shape[-2:], after.shape[-2:])
        return _viewed(functools.partial(_reshaped, before, after), tree) if alike else None
    if name == "slice":
        dim = args[0] if args else 0
        return _viewed(lambda x: x if x.shape[dim] == 1 else aten.slice(x, *args), tree)
    if name == "select" and args[0] % before.ndim < before.ndim - 2:
        dim, index = args
        return _viewed(lambda x: x.select(dim, 0 if x.shape[dim] == 1 else index), tree)
    if name in _TRANSPOSES:
        return _viewed(lambda x: getattr(aten, name)(x, *args), tree)
    return None


def _only_broadcasts(before: Tensor, after: Tensor) -> bool:
    pairs = zip(reversed(before.shape), reversed(after.shape), strict=False)
    return all(same_shape([old], [1]) or same_shape([old], [new]) for old, new in pairs)


def _reshaped(before: Tensor, after: Tensor, leaf: Tensor) -> Tensor:
    """Only the dims ahead of the queries change."""
    matrix = leaf.shape[-2:]
    if all(same_shape([n], [1]) for n in leaf.shape[:-2]):
        return _with_dims(leaf.reshape(matrix), after.ndim)
    return leaf.expand(*before.shape[:-2], *matrix).reshape(*after.shape[:-2], *matrix)


def _cast(tree: _Tree, dtype: torch.dtype) -> Apply:
    return Apply(aten._to_copy, (tree,), dtype, (("dtype", dtype),))


def _broadcast(tree: _Tree, ndim: int) -> _Tree:
    return _viewed(lambda x: _with_dims(x, ndim), tree)


def _with_dims(x: Tensor, ndim: int) -> Tensor:
    """A scalar stays one, since it has less say in the dtype of a result."""
    return x[(None,) * (ndim - x.ndim)] if 0 < x.ndim < ndim else x


def _viewed(view: Callable[[Tensor], Tensor], tree: _Tree) -> _Tree:
    viewed: _Tree = _mapped(lambda x: view(x) if x.ndim else x, tree)
    return viewed


def _mapped(f: Callable[[Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, Apply):
        return dataclasses.replace(tree, args=tuple(_mapped(f, x) for x in tree.args))
    return f(tree) if isinstance(tree, Tensor) else tree


def _leaves(tree: Any) -> Iterator[Tensor]:
    if isinstance(tree, Tensor):
        yield tree
    for x in tree.args if isinstance(tree, Apply) else ():
        yield from _leaves(x)


def _run_on_host(op: Op, operands: Sequence[Tensor]) -> Tensor:
    def bound(x: Any) -> Any:
        if isinstance(x, Ref):
            return operands[x.place]
        if isinstance(x, list | tuple):
            return list(map(bound, x))
        return torch.device("cpu") if isinstance(x, torch.device) else x

    assert op.call is not None and op.aten
    result = op.aten(*bound(op.call.args), **{k: bound(x) for k, x in op.call.kwargs.items()})
    return result if isinstance(result, Tensor) else result[0]
