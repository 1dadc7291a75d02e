"""Deciding whether two sides differ by more than rounding, and which is wrong."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fshard.testing.batches import Observation
from fshard.testing.options import Options
from fshard.testing.report import Divergence

TOLERANCES = {
    torch.float64: (1e-10, 1e-14),
    torch.float32: (1e-4, 1e-6),
    torch.float16: (4e-3, 3e-4),
    torch.bfloat16: (3e-2, 2e-3),
}
"""The error allowed in a leaf: a fraction of its size, plus one of its largest sibling's.

The second covers a gradient that is zero but for rounding, such as a bias's before a norm.
"""


class Gap(NamedTuple):
    error: float
    allowed: float
    detail: str = ""

    @property
    def matters(self) -> bool:
        return self.error > self.allowed


class ToleranceCheck:
    """Sizes are root mean squares. A parameter's error is measured against its update."""

    def __init__(self, peer: str, state: Mapping[str, Tensor], options: Options) -> None:
        self._peer = peer
        self.adaptive = options.optimizer == "adamw"
        """Whether the optimizer scales each element by the size of its own gradient."""
        self.start = state
        """The parameters before this step."""
        dtypes = {options.dtype, *(x.dtype for x in state.values())} & TOLERANCES.keys()
        coarsest = max((TOLERANCES[d] for d in dtypes if d), default=TOLERANCES[torch.float32])
        self._relative, self._floor = coarsest
        if options.tolerance is not None:
            self._floor *= options.tolerance / self._relative
            self._relative = options.tolerance
        self._unsettled: dict[str, Tensor] = {}

    def between(
        self, step: int, ours: Observation, theirs: Observation, single: Observation
    ) -> Iterator[Divergence]:
        """Where fshard and the peer differ."""
        self._note_unsettled(ours, theirs)
        for quantity, name, gap in self._gaps(ours, theirs, self._peer):
            largest = self._largest(quantity, single)
            us, them = (self._gap(quantity, name, x, single, largest, "") for x in (ours, theirs))
            wrong = "fshard" if us.error > them.error or theirs is single else self._peer
            wrong = "both" if us.matters and them.matters else wrong
            yield Divergence(step, quantity, name, gap.error, wrong, gap.detail)

    def shared(self, step: int, ours: Observation, single: Observation) -> Iterator[Divergence]:
        """Where two sides that agree differ from one process. Parameters would only follow."""
        for quantity, name, gap in self._gaps(ours, single, "one process"):
            if quantity != "parameter":
                detail = f"fshard and {self._peer} agree, but against one process {gap.detail}"
                yield Divergence(step, quantity, name, gap.error, "both", detail)

    def activation_gap(self, x: Tensor, plain: Tensor) -> Gap:
        """How a module's output, or its gradient, differs from that in plain PyTorch."""
        difference = (_wide(x) - _wide(plain)).masked_fill(x == plain, 0)
        if not difference.isfinite().all():
            return Gap(math.inf, 0, "it is not finite")
        error = _rms(difference) / (max(_rms(x), _rms(plain)) or 1)
        detail = f"the relative error is {error:.2g}, where {self._relative:.2g} is allowed"
        return Gap(error, self._relative, detail)

    def _gaps(self, a: Observation, b: Observation, other: str) -> Iterator[tuple[str, str, Gap]]:
        for quantity in b:
            largest = self._largest(quantity, b)
            for name in b[quantity] | a[quantity]:
                gap = self._gap(quantity, name, a, b, largest, other)
                if gap.matters:
                    yield quantity, name, gap

    def _gap(
        self, quantity: str, name: str, a: Observation, b: Observation, largest: float, other: str
    ) -> Gap:
        x, y = a[quantity].get(name), b[quantity].get(name)
        if x is None or y is None:
            present = y if x is None else x
            if present is None or ("gradient" in quantity and not present.any()):
                return Gap(0, 0)
            who = "fshard" if x is None else other
            return Gap(math.inf, 0, f"it is missing in {who}, and not zero on the other side")
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            ours, theirs = (f"{tuple(z.shape)} {z.dtype}" for z in (x, y))
            return Gap(math.inf, 0, f"it is {ours} in fshard but {theirs} in {other}")
        if not (x.is_floating_point() or x.is_complex()):
            count = int((x != y).sum())
            return Gap(count / max(x.numel(), 1), 0, f"{count} of {x.numel()} integers differ")
        difference = _wide(x) - _wide(y)
        if quantity == "buffer":  # Equal infinities are a mask. Elsewhere they hide everything.
            difference = difference.masked_fill(x == y, 0)
        if not difference.isfinite().all():
            sides = [who for who, z in (("fshard", x), (other, y)) if not z.isfinite().all()]
            return Gap(math.inf, 0, f"it is not finite in {' and '.join(sides)}")
        scale = max(self._size(quantity, name, x), self._size(quantity, name, y))
        allowed = self._relative * scale + self._floor * largest
        if quantity == "parameter":
            allowed += torch.finfo(x.dtype).eps * _rms(y)
            if name in self._unsettled:
                difference = difference.masked_fill(self._unsettled[name], 0)
        error, allowed = _rms(difference) / (scale or 1), allowed / (scale or 1)
        what = "the error in its update" if quantity == "parameter" else "the relative error"
        return Gap(error, allowed, f"{what} is {error:.2g}, where {allowed:.2g} is allowed")

    def _size(self, quantity: str, name: str, x: Tensor) -> float:
        if quantity == "parameter" and name in self.start and x.shape == self.start[name].shape:
            return _rms(_wide(x) - self.start[name].to(x.device))
        return _rms(x)

    def _largest(self, quantity: str, seen: Observation) -> float:
        if quantity.endswith("loss") or quantity == "buffer":
            return 1  # A mean near zero is no more exact than its terms.
        found = seen[quantity].items()
        return max((self._size(quantity, name, x) for name, x in found if x is not None), default=0)

    def _note_unsettled(self, ours: Observation, theirs: Observation) -> None:
        """Adam makes a whole step of an element that is only rounding noise, so those are left."""
        for name, x in ours.get("gradient", {}).items() if self.adaptive else ():
            y = theirs["gradient"].get(name)
            if x is not None and y is not None and x.shape == y.shape:
                noisy = (x - y).abs() > self._relative / 4 * y.abs()
                self._unsettled[name] = noisy | self._unsettled.get(name, False)


def _wide(x: Tensor) -> Tensor:
    return x.to_dense().to(torch.promote_types(x.dtype, torch.float32))


def _rms(x: Tensor) -> float:
    """Of the finite elements: in float64, so that no square overflows, and a piece at a time."""
    pieces = _wide(x).reshape(-1).split(2**16)
    norms = (float(piece.abs().double().nan_to_num(0, 0, 0).norm()) for piece in pieces)
    return math.hypot(*norms) / math.sqrt(max(x.numel(), 1))
