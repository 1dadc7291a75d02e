"""The choices that trade a plan's memory for its speed."""

import math
import numbers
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

    Args:
        prefetch: How many buckets are gathered ahead of the one in use. This and the sizes may be
            `math.inf`.
        bucket_bytes: The most that small tensors are grouped into. Unless given, 4 MiB on CPUs, and
            on GPUs 32 MiB to 1 GiB, rising with the model and the ranks.
        keep_bytes: How much gathered weight stays from forward to backward, last used first.
        passes: Experimental: functions of your own that rewrite the schedule, each checked by the
            verifier. See `fshard.plan.experimental`.
        memory: The most bytes that a rank's tensors may take, arguments included. The planner
            then recomputes, chunks, keeps and prefetches so as to be fastest within it. A
            `prefetch` or `keep_bytes` other than the default stays as it is given.

    Example:
        >>> step = fshard.jit(fshard.fsdp(loss), schedule=fshard.Schedule(prefetch=2))
    """

    prefetch: float = 1
    bucket_bytes: float = DefaultBytes(CPU_BUCKET_BYTES)
    keep_bytes: float = 0
    passes: Sequence[Callable[[Program], Program]] = ()
    memory: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.passes, list | tuple) or not all(map(callable, self.passes)):
            raise FshardError(f"Schedule's passes is {self.passes!r}. Pass a tuple of functions.")
        object.__setattr__(self, "passes", tuple(self.passes))
        is_number = isinstance(self.memory, numbers.Real) and not isinstance(self.memory, bool)
        if self.memory is not None and not (is_number and self.memory >= 0):
            raise FshardError(
                f"Schedule's memory is {self.memory!r}. Pass a number of bytes, such as "
                "70 * 2**30, or None."
            )
        for name in ("prefetch", "bucket_bytes", "keep_bytes"):
            value = getattr(self, name)
            valid = isinstance(value, int | float) and value >= 0
            if not valid or (name == "prefetch" and value != math.inf and value % 1):
                raise FshardError(
                    f"Schedule's {name} is {value!r}. Pass a whole number, 0 or more, or math.inf."
                )
