"""What the transforms share: naming arguments, and pulling a cotangent back through a function."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from fshard.lazy.call import differentiating
from fshard.sharding import (
    Tree,
    adjoints,
    is_array,
    is_inexact,
    is_transformed,
    local_tensor,
    pytree,
)
from fshard.sharding.blocks import LocalAxes, blocks
from fshard.sharding.severed import graph_nodes, leaves_among, severed
from fshard.utils import FshardError, torch_compat
from fshard.utils.context_vars import set_context_var

F = TypeVar("F", bound=Callable[..., Any])

_differentiating = ContextVar("fshard.differentiating", default=False)
_nested = ContextVar("fshard.nested", default=False)


def is_differentiating() -> bool:
    """Whether this runs inside a function whose gradient fshard is taking."""
    return _differentiating.get()


def is_nested() -> bool:
    """Whether the gradient that fshard is taking will be differentiated in its turn."""
    return _nested.get()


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


def argument_blocks(
    args: Sequence[Any], kwargs: Mapping[str, Any], local: LocalAxes
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with each `Sharded` leaf as this rank's block along the `local` axes."""
    return [blocks(x, local) for x in args], {name: blocks(x, local) for name, x in kwargs.items()}


class Constants:
    """The tensors that require a gradient, and that an outermost gradient took to be constant."""

    def __init__(self) -> None:
        self._leaves: list[weakref.ref[Tensor]] = []

    def note(self, nodes: Iterable[Any], inputs: Sequence[Tensor]) -> None:
        own = set(map(id, inputs))
        self._leaves += (weakref.ref(x) for x in leaves_among(nodes) if id(x) not in own)

    def severing(self, results: Tree) -> Tree:
        """`results`, through which backward raises. Leaves that the function made itself have gone
        with its graph by now or, in a recording, are fake."""
        found = (reference() for reference in self._leaves)
        leaves = [x for x in found if x is not None and type(x) is not torch_compat.FakeTensor]
        return severed(results, leaves)


def pull_back(
    fn: Callable[..., tuple[Tensor, list[Tensor]]],
    xs: Sequence[Tensor],
    constants: Constants,
    seed: Tensor | None = None,
) -> tuple[Tensor, list[Tensor], list[Tensor | None]]:
    """For `fn(*xs) -> (loss, aux)`: both, and the gradients.

    The gradients are those of `seed * loss`, and an unused input's may be `None`. Outermost this
    is plain autograd, which accepts more than `torch.func` does and builds no second-order graph.
    """
    tracking = torch.is_grad_enabled()
    nested = tracking and (is_differentiating() or any(x.requires_grad for x in xs))
    if is_transformed():
        with torch.enable_grad():
            loss, pull, aux = torch.func.vjp(fn, *xs, has_aux=True)  # type: ignore[misc]
        cotangent = torch.ones_like(loss) if seed is None else seed.to(loss.dtype)
        return loss, aux, list(pull(cotangent, create_graph=tracking))

    with torch.inference_mode(False), torch.enable_grad(), set_context_var(_differentiating, True):
        inputs = [x.view_as(x) if nested and x.requires_grad else _fresh_leaf(x) for x in xs]
        # What backward runs again, such as `remat`, must see our context variables.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        guarded = _refusing_backward_through([x for x in inputs if not x.is_leaf])
        anchored = set_context_var(adjoints.differentiated, inputs[0] if inputs else None)
        with one_thread, set_context_var(_nested, nested), differentiating(), guarded, anchored:
            with adjoints.watching() as collectives:
                loss, aux = fn(*inputs)
            in_forward = list(map(_take_grad, inputs))
            tokens = adjoints.extra_roots(
                collectives, lambda more: graph_nodes(x.grad_fn for x in (loss, *more))
            )
            nodes = [] if nested else list(graph_nodes([loss.grad_fn]))
            if tracking:
                constants.note(nodes, inputs)
            # Such a checkpoint refuses `autograd.grad`, and works only with `backward`.
            reentrant = torch_compat.CheckpointNode in map(type, nodes)
            grads = _backward(loss, tokens, inputs, seed, nested=nested, reentrant=reentrant)
        # A `backward()` of the function's own stores a gradient: in forward, as in a chunked loss,
        # or in backward, as in a reversible layer.
        grads = [
            _plus(_plus(grad, _take_grad(x)), stored, seed)
            for grad, x, stored in zip(grads, inputs, in_forward, strict=True)
        ]
    return (loss, aux, grads) if nested else (loss.detach(), [x.detach() for x in aux], grads)


def _take_grad(x: Tensor) -> Tensor | None:
    if not x.is_leaf:
        return None
    grad, x.grad = x.grad, None
    return grad


def _plus(total: Tensor | None, x: Tensor | None, scale: Tensor | None = None) -> Tensor | None:
    if x is None:
        return total
    x = x if scale is None else x * scale.to(x.device, x.dtype)
    return x if total is None else total + x


@contextlib.contextmanager
def _refusing_backward_through(xs: Sequence[Any]) -> Iterator[None]:
    def refuse(_: object) -> None:
        raise FshardError(
            "The function calls backward(), but its arguments are being differentiated from "
            "outside too, so that gradient would go astray. Detach the arguments, or return "
            "the sum of the losses, with fshard.remat around each to save memory."
        )

    def guard_leaves(start: Any, _: object) -> None:
        """A leaf's node runs only to store its gradient, and so not under `autograd.grad`."""
        for node in graph_nodes([start]):
            if not node.next_functions:
                stack.callback(node.register_prehook(refuse).remove)

    with contextlib.ExitStack() as stack:
        for node in (x.grad_fn for x in xs):
            stack.callback(node.register_prehook(functools.partial(guard_leaves, node)).remove)
        yield


def _fresh_leaf(x: Tensor) -> Tensor:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


def _backward(
    loss: Tensor,
    tokens: list[Tensor],
    inputs: Sequence[Tensor],
    seed: Tensor | None,
    *,
    nested: bool,
    reentrant: bool,
) -> list[Tensor | None]:
    seeds: list[Any] = list(map(torch.zeros_like, tokens))
    roots = [*tokens, loss] if loss.requires_grad else tokens
    seeds += [None if seed is None else seed.to(loss.dtype)] * loss.requires_grad
    if not roots or not inputs:
        return [None] * len(inputs)
    if reentrant:
        torch.autograd.backward(roots, seeds)
        return list(map(_take_grad, inputs))
    return list(torch.autograd.grad(roots, inputs, seeds, create_graph=nested, allow_unused=True))
