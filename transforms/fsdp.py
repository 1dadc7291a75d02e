"""`fsdp`: a function of full tensors, as a function of sharded ones."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fshard.distributed.agreement.failure import spreading
from fshard.lazy.function import lazy_fsdp
from fshard.plan.schedule import Schedule
from fshard.sharding import pytree
from fshard.sharding.autograd import link
from fshard.sharding.blocks import LocalAxes, argument_blocks, checked_local
from fshard.sharding.gather import gather_leaves, is_sharded
from fshard.sharding.pytree import map_arguments
from fshard.sharding.sharded import Sharded, is_differentiable, local_tensor, with_local
from fshard.sharding.writes import refusing_writes
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf
from fshard.utils.object_graph import named_after

R = TypeVar("R")


def fsdp(
    f: Callable[..., R], *, local: LocalAxes = (), lazy: bool | Schedule = False
) -> Callable[..., R]:
    """Turns a function of full tensors into one of sharded tensors.

    Eagerly, that is one all-gather before `f` and one reduce-scatter after its backward. Under
    `jit`, the plan gathers each weight at its use.

    Args:
        f: The function. It must not write to its weights.
        local: The axes to leave ungathered, so that `f` gets this rank's block along them, as in
            JAX's `shard_map`. It is a name, several, or `local(path, leaf)`, which returns them for
            a `Sharded` leaf and its path within its argument.
        lazy: Whether to gather each weight at its use without `jit` too. Memory is then bounded
            though `f` branches on data, and ranks may take different paths through it. A
            `Schedule` also sets the buckets and the prefetch.

    Returns:
        A function that gathers every `Sharded` leaf of every argument, and then calls `f`.

    Example:
        >>> fshard.fsdp(loss)(params, x).item()
        4.0
    """
    if not isinstance(lazy, bool | Schedule):
        raise FshardError(f"lazy is {lazy!r}. Pass True, False or an fshard.Schedule.")
    if getattr(lazy, "memory", None) is not None:
        raise FshardError(
            "A memory budget needs a recorded step. Give the Schedule to jit, or set prefetch and "
            "bucket_bytes."
        )
    local = checked_local(local)

    @named_after(f)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        gathered: list[tuple[Sharded, Tensor]] = []
        tokens: list[Tensor] = []

        def linked(x: Any) -> Any:
            return with_local(x, link(local_tensor(x), tokens))

        def gather(leaves: Sequence[Sharded]) -> list[Tensor]:
            _check_on_device(leaves)
            fulls, links = gather_leaves(leaves)
            tokens.extend(links)
            gathered.extend(zip(leaves, fulls, strict=True))
            return fulls

        args, kwargs = map_arguments(*argument_blocks(args, kwargs, local), is_sharded, gather)
        # If `f` fails, the other ranks would wait in a reduction. But within backward an error may
        # be no failure: torch's checkpoint ends its recomputation by raising one.
        awaited = tokens and not torch_compat.in_backward()
        with (
            spreading(gathered[0][0].layout.mesh if awaited else None),
            refusing_writes([full for _, full in gathered], lambda i: _lost_write(gathered[i][0])),
        ):
            result = f(*args, **kwargs)
        if not tokens:
            return result
        # Backward then reduces even on a rank whose branch used no weight, as the others expect.
        return pytree.replace(result, is_differentiable, lambda outputs: map(linked, outputs))

    if lazy is False:
        return transformed
    return lazy_fsdp(f, transformed, Schedule() if lazy is True else lazy, local)


def _check_on_device(leaves: Sequence[Sharded]) -> None:
    for x in leaves:
        if x.layout.offload is not None:
            raise FshardError(
                f"fsdp got {leaf(x.layout.path)}, which is offloaded to {x.layout.offload}. "
                "Use fshard.offload(fshard.fsdp(f)), with offload outermost."
            )


def _lost_write(x: Sharded) -> str:
    return (
        f"The function wrote in place to {leaf(x.layout.path)}, a gathered copy, so the write "
        "would be lost. Compute a new tensor instead, or change the shards with fshard.tree.map "
        "outside fsdp."
    )
