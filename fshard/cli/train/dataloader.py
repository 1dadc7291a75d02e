"""Windows of tokens, in an order that depends on the seed alone."""

import functools
import hashlib
from dataclasses import dataclass

import torch
from torch import Tensor

from fshard.utils import FshardError

_HELD_OUT = 20
"""One window in this many is never trained on."""


@dataclass(frozen=True)
class Corpus:
    """Rows of `length + 1` tokens. A row's last token is only a target, and begins the next."""

    training: Tensor
    held_out: Tensor


def cut(tokens: Tensor, length: int) -> Corpus:
    """`tokens` as windows, of which the last twentieth is held out."""
    if len(tokens) < 2 * length + 1:
        raise FshardError(
            f"The data has {len(tokens)} tokens, and --length {length} needs {2 * length + 1}: a "
            "window to train on and one to hold out. Pass more text, or a smaller --length."
        )
    windows = tokens.unfold(0, length + 1, length)
    held = max(1, len(windows) // _HELD_OUT)
    return Corpus(windows[:-held], windows[-held:])


def batch_at(corpus: Corpus, size: int, seed: int, step: int) -> Tensor:
    """The batch of all ranks together at `step`, counted from 1. An epoch has each window once."""
    count = len(corpus.training)
    places = (divmod(place, count) for place in range((step - 1) * size, step * size))
    return corpus.training[[int(_order(count, seed, epoch)[i]) for epoch, i in places]].long()


def spread(rows: Tensor, most: int) -> Tensor:
    """Up to `most` of `rows`, evenly spaced."""
    count = min(most, len(rows))
    return rows[torch.arange(count) * len(rows) // count].long()


def derive_seed(*parts: object) -> int:
    """A seed for one purpose, unrelated to that for any other."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@functools.lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> Tensor:
    generator = torch.Generator().manual_seed(derive_seed("order", seed, epoch))
    return torch.randperm(count, generator=generator)
