"""What the transforms share: naming arguments, and pulling a cotangent back through a function."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from fshard.sharding import is_array, is_inexact, is_transformed, local_tensor, pytree
from fshard.utils import FshardError, torch_compat

F = TypeVar("F", bound=Callable[..., Any])

_differentiating = ContextVar("fshard.differentiating", default=False)


def is_differentiating() -> bool:
    """Whether this runs inside a function whose gradient fshard is taking."""
    return _differentiating.get()


def is_differentiable(x: Any) -> bool:
    return is_array(x) and is_inexact(local_tensor(x))


def named_after(f: Callable[..., Any]) -> Callable[[F], F]:
    """`functools.wraps`, less the attributes: `f` may be a module, or the result of `jit`."""
    return functools.wraps(f, updated=())  # type: ignore[return-value]


def positions(chosen: int | Iterable[int], count: int, name: str) -> tuple[int, ...]:
    """`chosen` as distinct positions among `count` positional arguments."""
    given = tuple(chosen) if isinstance(chosen, Iterable) else (chosen,)
    valid = all(type(i) is int and -count <= i < count for i in given)
    if not valid or len({i % count for i in given}) < len(given):
        raise FshardError(
            f"{name} is {chosen!r}, but the call has {count} positional arguments. "
            "List distinct positions, and pass those arguments by position."
        )
    return tuple(i % count for i in given)


def map_arguments(
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    chosen: Callable[[Any], bool],
    fn: Callable[[list[Any]], Iterable[Any]],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Passes the chosen leaves of all arguments through `fn` together. An argument that has none
    is handed on as the very same object."""
    keywords = sorted(kwargs)
    given = [*args, *(kwargs[name] for name in keywords)]
    places = [i for i, x in enumerate(given) if any(map(chosen, pytree.leaves(x)))]
    for i, x in zip(places, pytree.replace([given[i] for i in places], chosen, fn), strict=True):
        given[i] = x
    named = dict(zip(keywords, given[len(args) :], strict=True))
    return tuple(given[: len(args)]), {name: named[name] for name in kwargs}


@contextlib.contextmanager
def set_context_var(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def pull_back(
    fn: Callable[..., tuple[Tensor, list[Tensor]]], xs: Sequence[Tensor], seed: Tensor | None = None
) -> tuple[Tensor, list[Tensor], list[Tensor | None]]:
    """For `fn(*xs) -> (loss, aux)`: both, and the gradients.

    The gradients are those of `seed * loss`, and an unused input's may be `None`. Outermost this
    is plain autograd, which accepts more than `torch.func` does and builds no second-order graph.
    """
    nested = torch.is_grad_enabled() and (is_differentiating() or any(x.requires_grad for x in xs))
    if is_transformed():
        nested = torch.is_grad_enabled()
        with torch.enable_grad():
            loss, pull, aux = torch.func.vjp(fn, *xs, has_aux=True)  # type: ignore[misc]
        cotangent = torch.ones_like(loss) if seed is None else seed.to(loss.dtype)
        return loss, aux, list(pull(cotangent, create_graph=nested))

    with torch.inference_mode(False), torch.enable_grad(), set_context_var(_differentiating, True):
        inputs = [x.view_as(x) if nested and x.requires_grad else _fresh_leaf(x) for x in xs]
        # What backward runs again, such as `remat`, must see our context variables.
        with torch.autograd.set_multithreading_enabled(False):
            loss, aux = fn(*inputs)
            grads = _backward(loss, inputs, seed, nested)
    return (loss, aux, grads) if nested else (loss.detach(), [x.detach() for x in aux], grads)


def _fresh_leaf(x: Tensor) -> Tensor:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


def _backward(
    loss: Tensor, inputs: Sequence[Tensor], seed: Tensor | None, nested: bool
) -> list[Tensor | None]:
    if not loss.requires_grad or not inputs:
        return [None] * len(inputs)
    seed = None if seed is None else seed.to(loss.dtype)
    if not nested and _has_reentrant_checkpoint(loss):
        loss.backward(seed)
        return [x.grad for x in inputs]
    return list(torch.autograd.grad(loss, inputs, seed, create_graph=nested, allow_unused=True))


def graph_nodes(start: Iterable[Any], stop: Iterable[Any] = ()) -> Iterator[Any]:
    """The autograd nodes that can be reached from those in `start` without passing `stop`."""
    seen, stack = {None, *stop}, list(start)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            yield node
            stack += [following for following, _ in node.next_functions]


def _has_reentrant_checkpoint(loss: Tensor) -> bool:
    """Such a checkpoint refuses `autograd.grad`, and works only with `backward`."""
    return any(isinstance(x, torch_compat.CheckpointNode) for x in graph_nodes([loss.grad_fn]))
