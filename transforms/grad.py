"""`grad` and `value_and_grad`, for trees of `Sharded` and plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core import Mesh
from fshard.distributed.failure import spreading
from fshard.sharding import Sharded, Tree, is_array, local_tensor, pytree, with_local
from fshard.sharding.collectives import pmean
from fshard.sharding.gather import offload_shards
from fshard.transforms._common import (
    Constants,
    is_differentiable,
    named_after,
    positions,
    pull_back,
)
from fshard.utils import FshardError, leaf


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

    def at(*xs: Tensor) -> Any:
        tree = structure.unflatten(map(with_local, leaves, xs))
        swaps = dict(zip(chosen, [tree] if isinstance(argnums, int) else tree, strict=True))
        return f(*(swaps.get(i, x) for i, x in enumerate(args)), **kwargs)

    with spreading(mesh := mesh_of(leaves)):
        loss, aux, grads = gradients(at, [local_tensor(x) for x in leaves], has_aux, constants)
    filled = map(lambda x, g: zeros_like(x) if g is None else with_local(x, g), leaves, grads)
    return loss, aux, structure.unflatten(filled), mesh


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
        kept.append(aux)
        return loss, [local_tensor(x) for x in pytree.leaves(aux) if is_array(x)]

    loss, tensors, grads = pull_back(flat, xs, constants, seed)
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


def zeros_like(x: Tensor | Sharded) -> Tensor | Sharded:
    """Zeros with the layout of `x`, offloaded as it is."""
    zeros = torch.zeros_like(local_tensor(x))
    return offload_shards([x.layout], [zeros])[0] if isinstance(x, Sharded) else zeros


def mesh_of(leaves: Sequence[Any]) -> Mesh | None:
    """The smallest mesh that holds every `Sharded` leaf."""
    meshes = list(dict.fromkeys(x.layout.mesh for x in leaves if isinstance(x, Sharded)))
    if len({mesh.world for mesh in meshes}) > 1:
        raise FshardError(
            "The parameters were sharded over meshes from different calls of make_mesh. "
            "Shard them all with one mesh."
        )
    return meshes[0].world.mesh(frozenset().union(*(m.names for m in meshes))) if meshes else None
