"""A vocabulary that is larger than that of the files. Old tokens keep their rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.interop.hf import hub
from fshard.interop.hf.conversion import Source

_SLAB = 2**20
"""How many elements are read at a time."""


@dataclass(frozen=True)
class Grown:
    """`source`, lengthened along `dim` by its mean, as `resize_token_embeddings` does.

    A new token's logit is then the mean of the old ones, so it takes little probability from them.
    """

    source: Source
    dim: int
    shape: tuple[int, ...]

    def fill(self, out: Tensor, offsets: Sequence[int]) -> None:
        length = out.shape[self.dim]
        kept = min(max(self.source.shape[self.dim] - offsets[self.dim], 0), length)
        old, new = out.split([kept, length - kept], self.dim)
        if old.numel():
            self.source.fill(old, offsets)
        if new.numel():
            mean = self._mean()
            for dim in set(range(out.ndim)) - {self.dim}:
                mean = mean.narrow(dim, offsets[dim], out.shape[dim])
            new.copy_(mean)

    def _mean(self) -> Tensor:
        """Summed in an order that does not depend on the mesh."""
        shape, offsets = list(self.source.shape), [0] * len(self.shape)
        count, total = shape[self.dim], torch.zeros((), dtype=torch.float64, device="cpu")
        step = max(_SLAB * count // torch.Size(shape).numel(), 1)
        for start in range(0, count, step):
            shape[self.dim], offsets[self.dim] = min(step, count - start), start
            self.source.fill(slab := total.new_empty(shape), offsets)
            total = total + slab.sum(self.dim, keepdim=True)
        return total / count


def grown(model: Any, found: Mapping[str, Source]) -> dict[str, Grown]:
    """The tensors in `found` that fit `model` but for its larger vocabulary."""
    state = model.state_dict(keep_vars=True)
    if all(x.shape == state[name].shape for name, x in found.items()):
        return {}
    try:
        table = model.get_input_embeddings().weight
    except (NotImplementedError, AttributeError):
        return {}
    names = next((some for some in hub.aliases(model).values() if state[some[0]] is table), [])
    old = next((found[name].shape[0] for name in names if name in found), len(table))
    made = {}
    for name, source in found.items() if old < len(table) else ():
        shape = tuple(state[name].shape)
        for dim in (dim for dim, n in enumerate(shape) if n == len(table)):
            if source.shape == (*shape[:dim], old, *shape[dim + 1 :]):
                made[name] = Grown(source, dim, shape)
    return made
