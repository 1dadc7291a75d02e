"""Records `torch.cond` and `flex_attention`, which take functions, as ordinary operators."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.plan.ir import branches
from fshard.plan.ir.graph import Op
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.overrides import OverrideMode, Overrides
from fshard.plan.trace.switch import Choice
from fshard.sharding import pytree
from fshard.utils import torch_compat
from fshard.utils.errors import CannotRecordError, user_frame, warn


def overrides(graph: GraphBuilder, mode: OverrideMode) -> Overrides:
    """Both call the user's functions, so they turn `mode` on again."""

    def within(f: Callable[..., Any], *args: Any) -> Any:
        with mode:
            return f(*args)

    return {
        torch_compat.cond_op: functools.partial(within, _cond, graph),
        torch_compat.flex_attention_op: functools.partial(within, _flex_attention),
    }


def _flex_attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Any:
    kind = query.device.type
    if kind != "cpu":
        warn(
            "Under jit, flex_attention builds the whole matrix of scores, as it does without "
            "torch.compile. For its fused kernel, leave out jit and use fsdp(f, lazy=True)."
        )
    if kind != "meta" and torch.is_autocast_enabled(kind):
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    with torch_compat.no_autocast():
        return torch_compat.unfused_flex_attention(query, key, value, *rest)


def _cond(
    graph: GraphBuilder, pred: Any, on_true: Any, on_false: Any, operands: Sequence[Any]
) -> Any:
    """Both branches are recorded, forward and backward, and each call runs one."""
    number = pred.reshape(()).bool().long().item() if isinstance(pred, Tensor) else bool(pred)
    if isinstance(number, int):
        return (on_true if number else on_false)(*operands)
    if graph.in_branch:
        raise CannotRecordError(f"{user_frame()}: jit cannot record one torch.cond in another.")
    choice = Choice(graph, graph.value(number), 2)
    forks: dict[int, tuple[Tensor, Sequence[Tensor]]] = {}

    def record(case: int, branch: Callable[..., Any]) -> tuple[list[Any], pytree.Structure]:
        def gated(x: Tensor) -> Tensor:
            if id(x) not in forks:
                with torch.enable_grad() if differentiating else contextlib.nullcontext():
                    forks[id(x)] = x, choice.forked(x)
            return forks[id(x)][1][case]

        with _Gating(gated) as mode:
            result = branch(*mode.inside(operands))
        return pytree.flatten(result)

    differentiating, graph.in_branch, start = torch.is_grad_enabled(), True, len(graph.ops)
    try:
        (first, structure), (second, other) = record(0, on_false), record(1, on_true)
    finally:
        graph.in_branch = False
    _check_skippable(graph.ops[start:])
    if structure != other or list(map(_form, first)) != list(map(_form, second)):
        raise CannotRecordError(
            f"{user_frame()}: under jit, the branches of torch.cond must return tensors of the "
            "same shapes and dtypes."
        )
    pairs = zip(first, second, strict=True)
    return structure.unflatten(
        choice.joined(xs) if torch.is_tensor(xs[0]) else xs[0] for xs in pairs
    )


class _Gating(TorchFunctionMode):
    """Passes each tensor from outside a branch, closed over or not, through `gated`."""

    def __init__(self, gated: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._gated, self._ours = gated, dict[int, Tensor]()

    def inside(self, tree: Any) -> Any:
        def one(x: Tensor) -> Tensor:
            return x if id(x) in self._ours else self._gated(x)

        with torch_compat.no_torch_function_modes():
            return self._kept(pytree.replace(tree, torch.is_tensor, lambda xs: map(one, xs)))

    def _kept(self, tree: Any) -> Any:
        self._ours.update((id(x), x) for x in pytree.leaves(tree) if isinstance(x, Tensor))
        return tree

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self.inside((args, kwargs or {}))
        return self._kept(func(*args, **kwargs))


def _form(x: Any) -> object:
    return str((x.shape, x.dtype, x.device)) if isinstance(x, Tensor) else x


def _check_skippable(ops: Sequence[Op]) -> None:
    """An operation is skipped through what it reads, so one that reads nothing would always run."""
    is_gated = branches.cases(ops).__contains__
    for op in ops:
        if op.call is None or (op.impure and branches.condition(op, is_gated) is None):
            raise CannotRecordError(
                f"{op.line}: jit cannot skip this in a branch of torch.cond. Make draws, "
                "collectives and calls of debug outside it."
            )


def check_joined(ops: Sequence[Op]) -> None:
    """Raises if what only one branch computes is needed whichever is taken."""
    gated = branches.cases(ops)
    for op in ops if gated else ():
        if op.call is None and any(value in gated for value in op.reads):
            raise CannotRecordError(
                "A branch of torch.cond stores a tensor outside itself, or hands one that it "
                "closes over to an autograd.Function. Use its operands and results."
            )
