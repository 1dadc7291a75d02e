"""`fsdp(f, lazy=True)`: calls `f` on lazy weights."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.context import grad_context, recorder
from fshard.lazy import autograd
from fshard.lazy.call import LazyCall
from fshard.lazy.weight import LazyWeight
from fshard.plan.schedule import Schedule
from fshard.sharding import pytree
from fshard.sharding.autograd import is_transformed
from fshard.sharding.blocks import LocalAxes, argument_blocks
from fshard.sharding.gather import Gathered, gather_leaves, is_sharded
from fshard.sharding.pytree import map_arguments
from fshard.sharding.sharded import Sharded, is_differentiable, local_tensor, with_local
from fshard.sharding.streaming import Streaming
from fshard.utils.object_graph import named_after


def lazy_fsdp(
    f: Callable[..., Any], plain: Callable[..., Any], schedule: Schedule, local: LocalAxes
) -> Streaming:
    """`f` as a function of shards. Where lazy weights cannot serve, it calls `plain` instead."""
    inner = inspect.unwrap(f)
    identity = getattr(inner, "__code__", type(inner))

    @named_after(f)
    def usual(*args: Any, **kwargs: Any) -> Any:
        on_device = all(x.layout.offload is None for x in _shards(args, kwargs))
        return (streamed if on_device and _can_be_lazy(args, kwargs) else plain)(*args, **kwargs)

    @named_after(f)
    def streamed(*args: Any, **kwargs: Any) -> Any:
        return _call(f, *argument_blocks(args, kwargs, local), schedule, identity)

    return Streaming(usual, streamed, _can_be_lazy)


def _can_be_lazy(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if recorder.get() is not None or is_transformed() or grad_context.get().nested:
        return False
    return len({x.layout.mesh.world for x in _shards(args, kwargs)}) == 1


def _call(
    f: Callable[..., Any], args: Any, kwargs: Any, schedule: Schedule, identity: object
) -> Any:
    calls: list[LazyCall] = []
    tokens: list[Tensor] = []

    def begin(leaves: Sequence[Sharded]) -> Gathered:
        calls.append(LazyCall(leaves, schedule, identity))
        return autograd.weights(calls[0])

    def gather(leaves: Sequence[Sharded]) -> list[Tensor]:
        weights, links = gather_leaves(leaves, begin)
        # Where `accumulate` takes the gradients unreduced, a weight stands in for the token.
        tokens.extend(links or [x for x in weights if x.requires_grad])
        return weights

    args, kwargs = map_arguments(args, kwargs, is_sharded, gather)
    call, token = calls[0], min(tokens, key=Tensor.numel, default=None)

    def is_ours(x: Any) -> bool:
        return isinstance(x, LazyWeight) and x.call is call

    def leaving(x: Any) -> Any:
        return with_local(x, autograd.leaving(call, local_tensor(x), token))

    try:
        with _plain_cond():
            result = f(*args, **kwargs)
        result = pytree.replace(result, is_ours, lambda xs: map(torch.clone, xs))
        call.end_forward()
    except BaseException as error:
        call.fail(error)
        raise
    if not call.differentiable:
        return result
    return pytree.replace(result, is_differentiable, lambda xs: map(leaving, xs))


_cond_lock, _conds = threading.Lock(), list[Any]()
"""For each lazy call that is running in any thread, the `torch.cond` from before them all."""


@contextlib.contextmanager
def _plain_cond() -> Iterator[None]:
    """`torch.cond` compiles its branches, which lazy weights do not allow. An `if` is the same."""

    def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Sequence[Any] = ()) -> Any:
        if recorder.get() is not None:  # Another thread may be recording meanwhile.
            return real(pred, true_fn, false_fn, tuple(operands))
        return (true_fn if pred else false_fn)(*operands)

    with _cond_lock:
        _conds.append(real := _conds[0] if _conds else torch.cond)
        torch.cond = cond
    try:
        yield
    finally:
        with _cond_lock:
            _conds.pop()
            torch.cond = cond if _conds else real


def _shards(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Sharded]:
    return [x for x in pytree.leaves((args, kwargs)) if is_sharded(x)]
