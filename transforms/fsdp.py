"""`fsdp`: a function of whole tensors, as a function of sharded ones."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch import Tensor

from fshard.core.trace_state import recorder
from fshard.sharding import pytree
from fshard.sharding.autograd import is_inexact, link
from fshard.sharding.gather import gather_leaves, is_sharded
from fshard.sharding.sharded import Sharded, holding, is_array, stored
from fshard.transforms._common import map_arguments, named_after
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, leaf

R = TypeVar("R")


def fsdp(f: Callable[..., R]) -> Callable[..., R]:
    """`f` after gathering every `Sharded` leaf of every argument.

    Eagerly, that is one gather before `f` and one reduction after its backward. Under `jit`, the
    plan gathers each weight at its use.
    """

    @named_after(f)
    def transformed(*args: Any, **kwargs: Any) -> Any:
        gathered: list[tuple[Sharded, Tensor, int]] = []
        tokens: list[Tensor] = []

        def gather(leaves: Sequence[Sharded]) -> list[Tensor]:
            _refuse_resting(leaves)
            wholes, links = gather_leaves(leaves)
            tokens.extend(links)
            gathered.extend(zip(leaves, wholes, map(torch_compat.version, wholes), strict=True))
            return wholes

        args, kwargs = map_arguments(args, kwargs, is_sharded, gather)
        result = f(*args, **kwargs)
        _refuse_writes(gathered)
        if not tokens:
            return result
        # Backward then reduces even on a rank whose branch used no weight, as the others expect.
        return pytree.replace(
            result,
            lambda x: is_array(x) and is_inexact(stored(x)),
            lambda outputs: [holding(x, link(stored(x), tokens)) for x in outputs],
        )

    return transformed


def _refuse_resting(leaves: Sequence[Sharded]) -> None:
    for x in leaves:
        if x.layout.rest is not None:
            raise FshardError(
                f"fsdp got {leaf(x.layout.path)}, which rests on {x.layout.rest}, not on the "
                "device. Use fshard.offload(fshard.fsdp(f)), with offload outermost."
            )


def _refuse_writes(gathered: Sequence[tuple[Sharded, Tensor, int]]) -> None:
    active = recorder.get()
    for x, whole, version in gathered:
        hidden = active is not None and active.wrote(torch_compat.layers(whole)[-1])
        if hidden or torch_compat.version(whole) != version:
            raise FshardError(
                f"The function wrote in place to {leaf(x.layout.path)}, a gathered copy, so the "
                "write would be lost. Compute a new tensor instead, or change the shards with "
                "fshard.tree.map outside fsdp."
            )
