"""The choices that trade a plan's memory for its speed."""

import math
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fshard.core.comm_op import CommOp, default_bucket_bytes
from fshard.plan.ir.graph import Program
from fshard.utils.errors import FshardError


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How `jit` places communication. No schedule changes a result beyond rounding.

    Args:
        prefetch: How many buckets are gathered ahead of the one in use. Unless given, 1. This and
            the sizes may be `math.inf`.
        bucket_bytes: The most that small tensors are grouped into. Unless given, 4 MiB on CPUs, and
            on GPUs 32 MiB to 1 GiB, rising with the model and the ranks.
        keep_bytes: How much gathered weight stays from forward to backward, last used first. With
            microbatches it stays for all of them, smallest first. Unless given, 0.
        passes: Experimental: functions of your own that rewrite the schedule, each checked by the
            verifier. See `fshard.plan.experimental`.
        memory: The most bytes that a rank's tensors may take on its device, arguments included.
            The planner then recomputes and tiles so as to be fastest within it. It also chooses
            `prefetch` and `keep_bytes`, unless they are given, and which gradients are reduced
            only in the last microbatch.
        host_memory: The most bytes of host memory per rank to which the planner may offload
            activations, so as to stay within `memory`.

    Example:
        >>> step = fshard.jit(fshard.fsdp(loss), schedule=fshard.Schedule(prefetch=2))
    """

    prefetch: float | None = None
    bucket_bytes: float | None = None
    keep_bytes: float | None = None
    passes: Sequence[Callable[[Program], Program]] = ()
    memory: float | None = None
    host_memory: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.passes, list | tuple) or not all(map(callable, self.passes)):
            raise FshardError(f"Schedule's passes is {self.passes!r}. Pass a tuple of functions.")
        object.__setattr__(self, "passes", tuple(self.passes))
        for name in ("memory", "host_memory"):
            value = getattr(self, name)
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if value is not None and not (is_number and value >= 0):
                raise FshardError(
                    f"Schedule's {name} is {value!r}. Pass a number of bytes, such as "
                    "70 * 2**30, or None."
                )
        if self.host_memory is not None and self.memory is None:
            raise FshardError(
                "Schedule has host_memory and no memory. Activations are offloaded only to stay "
                "within a budget, so also pass memory, the bytes that the device may hold."
            )
        for name in ("prefetch", "bucket_bytes", "keep_bytes"):
            if (value := getattr(self, name)) is None:
                continue
            valid = isinstance(value, int | float) and value >= 0
            if not valid or (name == "prefetch" and value != math.inf and value % 1):
                raise FshardError(
                    f"Schedule's {name} is {value!r}. Pass a whole number, 0 or more, or math.inf."
                )


class Limits(NamedTuple):
    """The fields of a `Schedule` that place collectives, each with a value."""

    prefetch: float
    bucket_bytes: float
    keep_bytes: float


def with_defaults(schedule: Schedule, comms: Iterable[tuple[CommOp, int]] = ()) -> Limits:
    """The default bucket depends on a step's collectives, each given with its size."""
    prefetch, bucket_bytes = schedule.prefetch, schedule.bucket_bytes
    return Limits(
        prefetch=1 if prefetch is None else prefetch,
        bucket_bytes=default_bucket_bytes(comms) if bucket_bytes is None else bucket_bytes,
        keep_bytes=schedule.keep_bytes or 0,
    )
