"""`debug`: look at real values from within a transformed function."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fshard.core.context import effect, grad_context
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.sharding import pytree
from fshard.sharding.sharded import Sharded, is_array, local_tensor
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError


def debug(fn: Callable[..., object], *values: Any) -> None:
    """Calls `fn(*values)` with real values, at this point of every call, under `jit` too.

    `fn` gets detached copies, which it may keep. Under `vmap` they hold the whole batch. It is not
    called again when `remat` recomputes, and it must not run collectives.

    Args:
        fn: Such as `print`, or a list's `append`. Its result is dropped.
        values: Trees of tensors, sizes and other Python values.

    Example:
        >>> seen = []
        >>> step = fshard.jit(lambda x: fshard.debug(seen.append, x.sum().item()))
        >>> step(x), step(2 * x), seen
        (None, None, [16.0, 32.0])
    """
    if not callable(fn):
        raise FshardError(f"debug takes a function first, not a {type(fn).__name__}. Try print.")
    if grad_context.get().recomputing:
        return
    leaves, structure = pytree.flatten(values)
    places = [i for i, x in enumerate(leaves) if is_array(x) or isinstance(x, SYMBOLIC)]
    layouts = {i: x.layout for i, x in enumerate(leaves) if isinstance(x, Sharded)}
    others = [None if i in places else x for i, x in enumerate(leaves)]

    def call(*found: Any) -> None:
        filled = list(others)
        with torch_compat.no_transforms():
            for i, x in zip(places, found, strict=True):
                copy = x.clone() if isinstance(x, Tensor) else x  # Here no pass can drop it.
                filled[i] = Sharded(copy, layouts[i]) if i in layouts else copy
            fn(*structure.unflatten(filled))

    effect(call, *(_bare(leaves[i]) for i in places))


def _bare(x: Any) -> Any:
    if not is_array(x):
        return x
    with torch_compat.no_transforms():
        return torch_compat.bare(local_tensor(x)).detach()
