"""`grad` and `value_and_grad`, for trees of `Sharded` and plain tensors."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.context import (
    RanCollective,
    changed_grad_context,
    grad_context,
    is_differentiating,
)
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.failure import spreading
from fshard.lazy.call import LazyCall, ending_together
from fshard.sharding import adjoints, pytree
from fshard.sharding.autograd import is_transformed
from fshard.sharding.collectives import pmean
from fshard.sharding.gather import zeros_like
from fshard.sharding.marks import mark
from fshard.sharding.pytree import Tree, positions
from fshard.sharding.severed import graph_nodes, leaves_among, severed
from fshard.sharding.sharded import Sharded, is_array, is_differentiable, local_tensor, with_local
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf
from fshard.utils.object_graph import named_after


def value_and_grad(
    f: Callable[..., Any], *, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Differentiates a function that returns a scalar.

    Args:
        f: The function. Its scalar stands for its mean over ranks.
        argnums: The position of the argument to differentiate, or several.
        has_aux: Whether `f` returns `(scalar, aux)`.

    Returns:
        A function that returns `(value, grads)`, or `((value, aux), grads)`. The value is averaged
        over the mesh of the differentiated `Sharded` leaves, and `aux` stays per rank. An unused
        parameter gets zeros.

    Example:
        >>> value, grads = fshard.value_and_grad(fshard.fsdp(loss))(params, x)
    """

    @named_after(f)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        constants = Constants()
        loss, aux, grads, mesh = _differentiate(f, argnums, has_aux, args, kwargs, constants)
        value = loss if mesh is None else pmean(loss, mesh)
        return constants.severing(((value, aux) if has_aux else value, grads))

    return transformed


def grad(
    f: Callable[..., Any], *, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`value_and_grad`, without the value.

    Args:
        f, argnums, has_aux: As for `value_and_grad`.

    Returns:
        A function that returns `grads`, or `(grads, aux)`.

    Example:
        >>> fshard.grad(fshard.fsdp(loss))(params, x)
        {'w': Sharded((4, 4), float32, {'shard': 0})}
    """

    @named_after(f)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        constants = Constants()
        _, aux, grads, _ = _differentiate(f, argnums, has_aux, args, kwargs, constants)
        return constants.severing((grads, aux) if has_aux else grads)

    return transformed


class Constants:
    """The tensors that require a gradient, and that an outermost gradient took to be constant.

    `sharding/severed.py` says why its results must then refuse to be differentiated.
    """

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


def _differentiate(
    f: Callable[..., Any],
    argnums: Any,
    has_aux: bool,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    constants: Constants,
) -> tuple[Tensor, Tree, Tree, Mesh | None]:
    chosen = positions(argnums, len(args), "argnums")
    wanted = args[chosen[0]] if isinstance(argnums, int) else tuple(args[i] for i in chosen)
    leaves, structure = differentiable_leaves(wanted)

    def of_shards(*xs: Tensor) -> Any:
        tree = structure.unflatten(map(with_local, leaves, xs))
        swaps = dict(zip(chosen, [tree] if isinstance(argnums, int) else tree, strict=True))
        return f(*(swaps.get(i, x) for i, x in enumerate(args)), **kwargs)

    with spreading(mesh := mesh_of(leaves)):
        loss, aux, grads = gradients(
            of_shards, [local_tensor(x) for x in leaves], has_aux, constants
        )
    pairs = zip(leaves, grads, strict=True)
    filled = [zeros_like(x) if grad is None else with_local(x, grad) for x, grad in pairs]
    return loss, aux, structure.unflatten(filled), mesh


def differentiable_leaves(tree: Tree) -> tuple[list[Any], pytree.Structure]:
    leaves, structure = pytree.flatten(tree)
    for i, x in enumerate(leaves):
        if not is_differentiable(x):
            found = x.dtype if is_array(x) else type(x).__name__
            raise FshardError(
                f"Cannot differentiate with respect to {leaf(pytree.paths(structure)[i])}, which "
                f"is {found}. Pass it in another argument, as with frozen parameters."
            )
    return leaves, structure


def mesh_of(leaves: Sequence[Any]) -> Mesh | None:
    """The smallest mesh that holds every `Sharded` leaf."""
    meshes = list(dict.fromkeys(x.layout.mesh for x in leaves if isinstance(x, Sharded)))
    if len({mesh.world for mesh in meshes}) > 1:
        raise FshardError(
            "The parameters were sharded over meshes from different calls of make_mesh. "
            "Shard them all with one mesh."
        )
    return meshes[0].world.mesh(frozenset().union(*(m.names for m in meshes))) if meshes else None


def gradients(
    f: Callable[..., Any],
    xs: Sequence[Tensor],
    has_aux: bool,
    constants: Constants,
    seed: Tensor | None = None,
) -> tuple[Tensor, Tree, list[Tensor | None]]:
    """This rank's loss `f(*xs)`, its aux, and the gradient of each of `xs` that it uses."""
    kept: list[Tree] = []

    def flat(*inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        loss, aux = _loss_and_aux(f(*inputs), has_aux)
        mark("loss", None, loss)
        kept.append(aux)
        return loss, [local_tensor(x) for x in pytree.leaves(aux) if is_array(x)]

    loss, tensors, grads = _pull_back(flat, xs, constants, seed)
    aux = pytree.replace(kept.pop(), is_array, lambda old: map(with_local, old, tensors))
    return loss, aux, grads


def _loss_and_aux(result: Any, has_aux: bool) -> tuple[Tensor, Tree]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise FshardError("With has_aux=True, the function must return a pair: (loss, aux).")
    loss, aux = result if has_aux else (result, None)
    if not isinstance(loss, Tensor) or loss.ndim or not loss.is_floating_point():
        found = f"a {type(loss).__name__}"
        if isinstance(loss, Tensor):
            found = f"a {loss.dtype} tensor of shape {tuple(loss.shape)}"
        raise FshardError(
            f"A gradient needs a floating scalar, but the function returned {found}. "
            "Return the loss alone, or (loss, aux) with has_aux=True."
        )
    return loss, aux


def _pull_back(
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

    with torch.inference_mode(False), torch.enable_grad():
        inputs = [x.view_as(x) if nested and x.requires_grad else _fresh_leaf(x) for x in xs]
        lazy_calls: list[LazyCall] = []
        anchor = inputs[0] if inputs else None
        with (
            changed_grad_context(active=True, nested=nested, anchor=anchor, lazy_calls=lazy_calls),
            # What backward runs again, such as `remat`, must see that context.
            torch.autograd.set_multithreading_enabled(False),
            ending_together(lazy_calls),
            _refusing_backward_through([x for x in inputs if not x.is_leaf]),
        ):
            log: list[RanCollective] = []
            with changed_grad_context(collective_logs=(*grad_context.get().collective_logs, log)):
                loss, aux = fn(*inputs)
            in_forward = list(map(_take_grad, inputs))
            tokens = adjoints.forced_roots(
                log, lambda more: graph_nodes(x.grad_fn for x in (loss, *more))
            )
            nodes = [] if nested else list(graph_nodes([loss.grad_fn]))
            if tracking:
                constants.note(nodes, inputs)
            # A reentrant checkpoint refuses `autograd.grad`, and works only with `backward`.
            reentrant = torch_compat.CheckpointNode in map(type, nodes)
            grads = _backward(loss, tokens, inputs, seed, nested=nested, reentrant=reentrant)
        # A `backward()` of the function's own stores a gradient: in forward, as in a chunked loss,
        # or in backward, as in a reversible layer.
        grads = [
            _plus(_plus(grad, _take_grad(x)), stored, seed)
            for grad, x, stored in zip(grads, inputs, in_forward, strict=True)
        ]
    return (loss, aux, grads) if nested else (loss.detach(), [x.detach() for x in aux], grads)


def _fresh_leaf(x: Tensor) -> Tensor:
    return (x.clone() if x.is_inference() else x.detach()).requires_grad_()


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
    roots = list(tokens)
    if loss.requires_grad:
        roots.append(loss)
        seeds.append(None if seed is None else seed.to(loss.dtype))
    if not roots or not inputs:
        return [None] * len(inputs)
    if reentrant:
        torch.autograd.backward(roots, seeds)
        return list(map(_take_grad, inputs))
    return list(torch.autograd.grad(roots, inputs, seeds, create_graph=nested, allow_unused=True))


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
