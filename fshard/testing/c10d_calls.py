"""Seeing every collective of torch's, whether Python, DTensor, DDP or compiled code starts it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fshard.utils import torch_compat
from fshard.utils.dispatch import tensors_in

_KINDS = {
    "all_gather": ("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    "all_reduce": ("allreduce_", "allreduce_coalesced_"),
    "all_to_all": ("alltoall_", "alltoall_base_"),
    "barrier": ("barrier",),
    "broadcast": ("broadcast_",),
    "gather": ("gather_",),
    "reduce": ("reduce_",),
    "reduce_scatter": (
        "reduce_scatter_",
        "_reduce_scatter_base_",
        "reduce_scatter_tensor_coalesced_",
    ),
    "scatter": ("scatter_",),
}
_KEY = torch.DispatchKey.BackendSelect
"""Every call passes it, after autograd and tensor subclasses and before the backend."""


class Call(NamedTuple):
    """`nbytes` counts the full tensors, or for an all-to-all what this rank puts in."""

    kind: str
    nbytes: int
    members: tuple[int, ...]

    @property
    def sent_bytes(self) -> int:
        """As a plan counts them. One with a root is averaged over its ranks."""
        ranks = len(self.members)
        return (1 + (self.kind == "all_reduce")) * self.nbytes * (ranks - 1) // ranks


@contextlib.contextmanager
def before_each_collective(listener: Callable[[Call], None]) -> Iterator[None]:
    library = torch.library.Library("c10d", "IMPL")
    try:
        for kind, names in _KINDS.items():
            for name in names:
                op = getattr(torch.ops.c10d, name).default
                kernel = functools.partial(_kernel, listener, kind, op)
                library.impl(op, kernel, _KEY.name, with_keyset=True)
        yield
    finally:
        del library  # Its kernels go with it, even if a traceback keeps this frame.


def _kernel(listener: Callable[[Call], None], kind: str, op: Any, keys: Any, *args: Any) -> Any:
    place = [name for name, _ in torch_compat.parameters(op)].index("process_group")
    if not any(x.is_meta for x in tensors_in(args[:place])):  # Else it is only being traced.
        group = dist.ProcessGroup.unbox(args[place])
        sizes = [sum(x.nbytes for x in tensors_in(one)) for one in args[:place]]
        nbytes = {"all_to_all": sizes[-1], "barrier": 0}.get(kind, max(sizes))
        if kind in ("gather", "scatter"):  # Only the root holds all the parts.
            nbytes = sizes[kind == "gather"] * group.size()
        listener(Call(kind, nbytes, tuple(dist.get_process_group_ranks(group))))
    return op.redispatch(keys.remove(_KEY), *args)
