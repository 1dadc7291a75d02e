"""The choices that trade a plan's memory for its speed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fshard.core.comm_op import CPU_BUCKET_BYTES
from fshard.plan.ir.graph import Program
from fshard.utils.errors import FshardError


class DefaultBytes(int):
    """Stands for a `bucket_bytes` that was left out. As a number, it is the CPU's default."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How `jit` places communication. No schedule changes a result beyond rounding.

    `prefetch` is how many buckets are gathered ahead of the one in use. `bucket_bytes` is the most
    that small tensors are grouped into: unless given, 4 MiB on CPUs, and on GPUs 32 MiB to 1 GiB,
    rising with the model and the ranks. Up to `keep_bytes` of gathered weights stay from forward to
    backward, last used first. Each may be `math.inf`.

    `passes` are experimental: functions of your own that rewrite the schedule, each checked by the
    verifier. See `fshard.plan.experimental`.
    """

    prefetch: float = 1
    bucket_bytes: float = DefaultBytes(CPU_BUCKET_BYTES)
    keep_bytes: float = 0
    passes: Sequence[Callable[[Program], Program]] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.passes, list | tuple) or not all(map(callable, self.passes)):
            raise FshardError(f"Schedule's passes is {self.passes!r}. Pass a tuple of functions.")
        object.__setattr__(self, "passes", tuple(self.passes))
        for name in ("prefetch", "bucket_bytes", "keep_bytes"):
            value = getattr(self, name)
            valid = isinstance(value, int | float) and value >= 0
            if not valid or (name == "prefetch" and value != math.inf and value % 1):
                raise FshardError(
                    f"Schedule's {name} is {value!r}. Pass a whole number, 0 or more, or math.inf."
                )
