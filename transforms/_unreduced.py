"""How `accumulate` gets at a gathered weight's gradient before it is reduced."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fshard.core import Layout, Mesh
from fshard.sharding import Sharded, is_transformed
from fshard.sharding.autograd import dense
from fshard.sharding.gather import Gathered, Gathering, GatherMode, gather_at_once
from fshard.utils import torch_compat


class MicrobatchMode(GatherMode):
    """The gathers of one microbatch.

    Unless it is `alive`, their gradients are masked before a reduction can spread a NaN to other
    ranks. A local shard that has a sink sends its full gradient there, and is not reduced. It has
    one for each mesh over which it may be gathered, since `local=` makes the gradient a block.
    """

    def __init__(self, alive: Tensor | None) -> None:
        self._alive, self._sinks = alive, WeakIdKeyDictionary()
        self.diverted: set[int] = set()
        """The numbers of the sinks that a gather has taken."""

    def divert(self, sinks: Iterable[tuple[Tensor, Mesh, Tensor]]) -> None:
        for number, (shard, mesh, sink) in enumerate(sinks):
            self._sinks.setdefault(shard, {})[mesh] = number, sink

    def gather(self, leaves: Sequence[Sharded], how: Gathering = gather_at_once) -> Gathered:
        sinks = list(map(self._sink, leaves))
        pairs = zip(leaves, sinks, strict=True)
        fulls, tokens = how(
            [x if sink is None else Sharded(x.local_tensor.detach(), x.layout) for x, sink in pairs]
        )
        return list(map(self._intercepted, fulls, sinks)), tokens

    def converted(self, x: Sharded, local: Tensor, layout: Layout) -> Sharded:
        self._sinks[local] = self._sinks.get(x.local_tensor, {})
        return Sharded(local, layout)

    def _sink(self, x: Sharded) -> Any:
        found = None if is_transformed() else self._sinks.get(x.local_tensor, {}).get(x.layout.mesh)
        if found is None:
            return None
        self.diverted.add(found[0])
        return found[1]

    def _intercepted(self, x: Tensor, sink: Tensor | None) -> Any:
        x = x if sink is None else _Divert.apply(x, sink)
        return self.masked(x)

    def masked(self, x: Tensor) -> Any:
        masked = self._alive is not None and x.is_floating_point()
        return _MaskGrad.apply(x, self._alive) if masked else x


class _Divert(torch.autograd.Function):
    """`full`, with its gradient sent to `sink`."""

    @staticmethod
    def forward(ctx: Any, full: Tensor, sink: Tensor) -> Tensor:
        return full.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor]:
        return None, cotangent


def mask_nonfinite(x: Tensor, alive: Tensor | None) -> Tensor:
    """Unless `alive`, zero in place of what is not finite: a mean over no tokens is 0 / 0."""
    return x if alive is None else torch.where(alive, dense(x), dense(x).nan_to_num(0, 0, 0))


class _MaskGrad(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, alive: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.save_for_forward(inputs[1])
        # A backward() within the loss frees saved tensors. Only a transform's must be saved.
        ctx.alive = inputs[1] if len(torch_compat.layers(inputs[1])) == 1 else None

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        alive = ctx.saved_tensors[0] if ctx.alive is None else ctx.alive
        return mask_nonfinite(cotangent, alive), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor | None) -> Tensor:
        return tangent
