"""`cast`: run a function in another floating dtype."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fshard.sharding import pytree
from fshard.sharding.gather import cast_shard
from fshard.sharding.pytree import Tree, positions
from fshard.sharding.sharded import is_array
from fshard.sharding.streaming import Streaming
from fshard.utils.errors import FshardError
from fshard.utils.object_graph import named_after

R = TypeVar("R")


def cast(
    f: Callable[..., R],
    dtype: torch.dtype,
    *,
    argnums: int | Sequence[int] = 0,
    keep: Callable[[str], bool] | None = None,
) -> Callable[..., R]:
    """Runs a function in another floating dtype, differentiably.

    `fsdp(cast(f))` reduces gradients in the stored dtype, and `cast(fsdp(f))` in `dtype`.

    Args:
        f: The function.
        dtype: What the floating leaves are cast to.
        argnums: The position of the argument to cast, or several.
        keep: A leaf stays as it is if this accepts its path within its argument.

    Returns:
        A function that casts, and then calls `f`.

    Example:
        >>> fshard.fsdp(fshard.cast(loss, torch.bfloat16, argnums=(0, 1)))(params, x).dtype
        torch.bfloat16
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise FshardError(
            f"cast needs a floating dtype, not {dtype!r}: nothing else carries a gradient. "
            "Pass torch.bfloat16 or torch.float16, for example."
        )
    if isinstance(f, Streaming):
        return f.under(lambda g: cast(g, dtype, argnums=argnums, keep=keep))

    def convert(path: str, x: Any) -> Any:
        if not is_array(x) or not x.dtype.is_floating_point or (keep is not None and keep(path)):
            return x
        return x.to(dtype) if isinstance(x, Tensor) else cast_shard(x, dtype)

    def convert_all(tree: Tree) -> Tree:
        leaves, structure = pytree.flatten(tree)
        return structure.unflatten(map(convert, pytree.paths(structure), leaves))

    @named_after(f)
    def transformed(*args: Any, **kwargs: Any) -> R:
        chosen = positions(argnums, len(args), "argnums")
        return f(*(convert_all(x) if i in chosen else x for i, x in enumerate(args)), **kwargs)

    return transformed
