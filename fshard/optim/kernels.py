"""Running an optimizer's in-place kernel: as one operation of a plan, and on one device.

With offload, a parameter, its gradient and its moments may lie on different devices. The host waits
for each copy between them, so leaves are moved in batches.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.context import effect
from fshard.core.foreach import Foreach
from fshard.sharding.gather import relocated
from fshard.sharding.sharded import Sharded, local_tensor

LeafRows = Sequence[Sequence[Any]]
"""A row for each leaf of the parameters: the parameter, perhaps its gradient, and its moments."""

BATCH_BYTES = 256 * 2**20
"""How much of the parameters crosses between the host and the device at once."""


def opaque(update: Callable[..., None]) -> Callable[..., None]:
    """The kernel that runs `update(rate, number, grads, params, *moments)`, which writes in place.

    A plan records the call as one operation, without looking inside. It may join the calls for
    several leaves, so `grads`, `params` and each moment are lists with a tensor for each leaf.
    """

    def kernel(p: Tensor, g: Tensor, moments: Sequence[Tensor], rate: Any, number: Tensor) -> None:
        shared = [rate, number] if isinstance(rate, Tensor) else [number]
        constants = () if isinstance(rate, Tensor) else (rate,)
        tensors = [*shared, g, p, *moments]
        target = Foreach(update, constants, len(shared), 2 + len(moments))
        effect(target, *tensors, writes=range(len(shared) + 1, len(tensors)))

    return kernel


def on_each_device(x: Any) -> Callable[[torch.device], Any]:
    """A function from a device to `x` there, which copies a tensor only once to each."""
    return functools.cache(lambda device: x.to(device) if isinstance(x, Tensor) else x)


def batches(rows: LeafRows) -> Iterator[LeafRows]:
    """Runs of rows whose first leaves take about `BATCH_BYTES` together."""
    ends = itertools.accumulate(local_tensor(row[0]).nbytes for row in rows)
    for _, run in itertools.groupby(zip(ends, rows, strict=True), lambda x: x[0] // BATCH_BYTES):
        yield [row for _, row in run]


def colocated(rows: LeafRows, likes: LeafRows) -> list[list[Any]]:
    """`rows`, with a copy in place of each leaf that is not on the device of its like."""
    away = {
        (i, j): like.layout.offload
        for i, pair in enumerate(zip(rows, likes, strict=True))
        for j, (x, like) in enumerate(zip(*pair, strict=True))
        if isinstance(x, Sharded) and x.layout.device != like.layout.device
    }
    copies = relocated([rows[i][j] for i, j in away], list(away.values()))
    moved = dict(zip(away, copies, strict=True))
    return [[moved.get((i, j), x) for j, x in enumerate(row)] for i, row in enumerate(rows)]
