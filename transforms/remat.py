"""`remat`: keep a function's inputs, and compute the rest again in backward.

There are three ways in. Under `jit` a pass repeats the recorded operations. Under plain autograd
`torch.utils.checkpoint` drops the saved tensors. `torch.func` refuses the hooks which that takes,
so there the function's graph is replaced by a node that runs it again.
"""

import copy
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import checkpoint

from fshard.core import Mesh, recorder
from fshard.sharding import Sharded, is_array, local_tensor, pytree, with_local
from fshard.sharding.autograd import is_tracked, is_transformed
from fshard.sharding.gather import gather_mode
from fshard.sharding.severed import graph_nodes
from fshard.transforms._common import is_differentiable, map_arguments, named_after
from fshard.transforms._remat_replay import Replay
from fshard.utils import FshardError, reachable, torch_compat

R = TypeVar("R")


def remat(f: Callable[..., R], *, save: Callable[[Any], bool] | None = None) -> Callable[..., R]:
    """Activation checkpointing: keeps the inputs, and computes the rest again in backward.

    It makes the same random draws, and updates buffers only once. Without `jit`, `f` runs again,
    and a result that differs from the first is an error. Directly under `vmap`, and in forward
    mode, it saves nothing.

    Args:
        f: The function, such as one block of a model.
        save: `save(operator)` says whether to keep the results of an operator, such as
            `torch.ops.aten.mm.default`, and not to compute them again.

    Returns:
        A function with the same values and gradients.

    Example:
        >>> grads = fshard.grad(fshard.fsdp(fshard.remat(loss)))(params, x)
    """
    if save is not None and not callable(save):
        raise FshardError(
            f"save is {save!r}. Pass a function of an operator, such as "
            "`lambda op: op is torch.ops.aten.mm.default`."
        )

    @named_after(f)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        active = recorder.get()
        if active is not None:
            with active.recomputed(save):
                return f(*args, **kwargs)
        plain = not is_transformed()
        if torch_compat.forward_mode() or not (plain or torch_compat.innermost_transform_is_grad()):
            return f(*args, **kwargs)
        if not torch.is_grad_enabled():
            return f(*args, **kwargs)

        inputs = [local_tensor(x) for x in pytree.leaves((args, kwargs)) if is_array(x)]
        title = getattr(f, "__name__", "a function")
        replay = Replay(_of_tensors(f, args, kwargs), title, save)
        if not plain:
            return _rerun_in_backward(replay, inputs)
        with checkpoint.set_checkpoint_early_stop(False):
            return checkpoint.checkpoint(
                replay,
                *inputs,
                use_reentrant=False,
                preserve_rng_state=False,
                determinism_check="none",
            )

    return transformed


def _of_tensors(f: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
    """`f` as a function of the tensors in its arguments. The first call gets the caller's other
    objects. Later calls get copies of these as they were, since `f` may update one (a cache)."""
    unused, snapshot = [(args, kwargs)], _copy_around_tensors((args, kwargs))

    def at(*xs: Tensor) -> Any:
        a, k = unused.pop() if unused else _copy_around_tensors(snapshot)
        a, k = map_arguments(a, k, is_array, lambda old: map(_replaced, old, xs))
        return f(*a, **k)

    return at


def _copy_around_tensors(value: Any) -> Any:
    shared = reachable(value, (Tensor, Sharded, nn.Module, types.FunctionType, Mesh))
    try:
        return copy.deepcopy(value, {id(x): x for x in shared})
    except TypeError:  # Such as a lock or a file. If it matters, the replay will differ and raise.
        return value


def _replaced(like: Tensor | Sharded, x: Tensor) -> Tensor | Sharded:
    return gather_mode.get().converted(like, x, like.layout) if isinstance(like, Sharded) else x


def _rerun_in_backward(fn: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    """`fn(*inputs)`. Its own graph is dropped, except under tensors that it stored elsewhere."""
    entries = [x.view_as(x) if is_tracked(x) else x for x in inputs]
    boundary = [layer.grad_fn for x in entries for layer in torch_compat.layers(x)]
    result = fn(*entries)
    outputs = [local_tensor(x) for x in pytree.leaves(result) if is_differentiable(x)]
    tracked = [i for i, y in enumerate(outputs) if is_tracked(y)]
    if not tracked:
        return result
    _check_closure([outputs[i] for i in tracked], boundary)

    def again(*xs: Tensor) -> list[Tensor]:
        found = [local_tensor(y) for y in pytree.leaves(fn(*xs)) if is_differentiable(y)]
        return [found[i] for i in tracked]

    call = _Call(again, [i for i, x in enumerate(inputs) if is_tracked(x)], len(inputs))
    attached = _Rerun.apply(call, *inputs, *(outputs[i].detach() for i in tracked))
    for i, y in zip(tracked, attached, strict=True):
        outputs[i] = y
    return pytree.replace(result, is_differentiable, lambda old: map(with_local, old, outputs))


def _check_closure(outputs: Sequence[Tensor], boundary: Sequence[Any]) -> None:
    layers = [layer for y in outputs for layer in torch_compat.layers(y) if layer.requires_grad]
    nodes = graph_nodes([layer.grad_fn for layer in layers], boundary)
    reaches_leaf = any(isinstance(node, torch_compat.AccumulateGrad) for node in nodes)
    if reaches_leaf or any(layer.is_leaf for layer in layers):
        raise FshardError(
            "The function given to remat closes over a tensor that is being differentiated, and "
            "under torch.func it would get no gradient. Pass it in as an argument."
        )


class _Call:
    """A function of `count` tensors, of which those at `tracked` need gradients."""

    def __init__(self, fn: Callable[..., list[Tensor]], tracked: list[int], count: int) -> None:
        self.fn, self.tracked, self.count = fn, tracked, count

    def pull(self, *tensors: Tensor) -> list[Tensor]:
        """The gradients, from the inputs followed by the cotangents."""
        inputs = list(tensors[: self.count])

        def at(*xs: Tensor) -> list[Tensor]:
            swaps = dict(zip(self.tracked, xs, strict=True))
            return self.fn(*(swaps.get(i, x) for i, x in enumerate(inputs)))

        with torch.enable_grad():
            _, vjp, *_ = torch.func.vjp(at, *(inputs[i] for i in self.tracked))
        return list(vjp(list(tensors[self.count :])))


class _Rerun(torch.autograd.Function):
    """Takes a call's inputs and its detached outputs, and joins them."""

    @staticmethod
    def forward(call: _Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.detach() for y in tensors[call.count :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1 : 1 + ctx.call.count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        call, tensors = ctx.call, [*ctx.saved_tensors, *cotangents]
        # torch.func.grad keeps the graph of backward too, so that must be dropped as well.
        recorded = torch.is_grad_enabled() and torch_compat.innermost_transform_is_grad()
        if recorded and not torch_compat.forward_mode():
            grads = _rerun_in_backward(call.pull, tensors)
        else:
            grads = call.pull(*tensors)
        found = dict(zip(call.tracked, grads, strict=True))
        return None, *(found.get(i) for i in range(len(tensors)))

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], call: _Call, *tensors: Tensor) -> Any:
        inner, outer = dims[1 : 1 + call.count], dims[1 + call.count :]
        if all(dim is None for dim in inner):
            return _Rerun.apply(call, *tensors), outer
        outputs = [
            y.expand(info.batch_size, *y.shape).clone() if dim is None else y.movedim(dim, 0)
            for y, dim in zip(tensors[call.count :], outer, strict=True)
        ]
        fn = torch.func.vmap(call.fn, in_dims=inner, randomness=info.randomness)
        batched = _Call(fn, call.tracked, call.count)
        return _Rerun.apply(batched, *tensors[: call.count], *outputs), (0,) * len(outputs)
