"""Checksums of a call's inputs, which never make the host wait for a GPU.

A GPU's tensor is summed there, into a running total, and the total is copied to the host while the
step runs. The ranks compare it `LAG` calls later, so a difference is found that much later.
"""

import zlib
from collections import deque
from collections.abc import Mapping

import torch
from torch import Tensor

from fshard.plan.axes.facts import GENERATORS
from fshard.utils.rng_state import default_generators
from fshard.utils.tensors import as_bytes, raw

LAG = 4
_CHUNK = 2**20
_WORDS = {1: torch.uint8, 2: torch.int16}


def source(place: int, inputs: list[Tensor]) -> Tensor:
    """The input at `place`, or the state of the generator that it stands for."""
    if place >= 0:
        return inputs[place]
    return default_generators()[0 if place == GENERATORS["cpu"] else -1].get_state()


def checksum(x: Tensor) -> int:
    """For a tensor on a GPU, this waits."""
    return zlib.crc32(raw(x)) if x.is_cpu else int(_on_device(x))


def _on_device(x: Tensor) -> Tensor:
    """A sum of the words of `x`, each weighted by its place, so that their order counts."""
    dense = x.detach().resolve_conj().resolve_neg().contiguous()
    words = as_bytes(dense).view(_WORDS.get(x.element_size(), torch.int32))
    total = torch.zeros((), dtype=torch.int64, device=x.device)
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK]
        places = torch.arange(start + 1, start + 1 + len(chunk), device=x.device)
        total += (places.pow_(3) * chunk).sum()
    return total


class RunningTotals:
    """The sum of each input's checksums over some calls, for which `calls` stands."""

    def __init__(self) -> None:
        self.calls = 0
        self._totals: dict[int, Tensor] = {}
        self._downloads = deque[tuple[int, Tensor, torch.cuda.Event]](maxlen=LAG + 1)

    def add(self, call: int, tensors: Mapping[int, Tensor]) -> dict[int, tuple[int, int]]:
        """Gives the totals as they were `LAG` calls ago, if those have arrived."""
        if not tensors:
            return {}
        self.calls = hash((self.calls, call))
        self._totals = {i: _on_device(x) + self._totals.get(i, 0) for i, x in tensors.items()}
        pinned = torch.empty(len(tensors), dtype=torch.int64, device="cpu", pin_memory=True)
        pinned.copy_(torch.stack(list(self._totals.values())), non_blocking=True)
        self._downloads.append((self.calls, pinned, torch.cuda.current_stream().record_event()))
        calls, oldest, arrival = self._downloads[0]
        if len(self._downloads) <= LAG or not arrival.query():
            return {}
        return {i: (calls, total) for i, total in zip(tensors, oldest.tolist(), strict=True)}

    def read(self) -> dict[int, int]:
        """The present totals. This waits."""
        return {i: int(total) for i, total in self._totals.items()}
