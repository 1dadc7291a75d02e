"""What the rest of fshard needs to know about a `jit` recording in progress."""

import contextlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class TensorMeta(NamedTuple):
    """A contiguous tensor that has not been computed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Recorder(Protocol):
    adjoints: list[str]
    """The plain collectives whose operands autograd tracks, and those that backward has undone."""
    forced_adjoints: frozenset[str]
    """Those that it must track or undo, since another rank does."""

    def count_collective(self) -> int:
        """A number for a plain collective that has just been recorded."""

    def call(
        self,
        target: Any,
        tensors: Sequence[Tensor],
        results: Sequence[TensorMeta] = (),
        writes: Sequence[int] = (),
    ) -> list[Tensor]:
        """Records `target(*tensors)` as one step, without looking inside."""

    def estimate(self, size: Any, like: Any) -> None:
        """Has a `size` that depends on data count as `like` in the plan's figures."""

    def wrote(self, x: Tensor) -> bool:
        """Whether an operator has changed `x` in place, even without declaring it."""

    def before_each_call(self, check: Callable[[], None]) -> None:
        """Has `check` run whenever the plan is about to be used again."""

    def recomputed(
        self, save: Callable[[Any], bool] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """Marks the steps within as ones to run again in backward, but operators to `save`."""

    def repeat(self, body: Callable[..., Any], rows: Sequence[Any]) -> list[Any]:
        """Records `[body(row) for row in rows]`, with one subgraph for those that run alike."""


recorder: ContextVar[Recorder | None] = ContextVar("fshard.recorder", default=None)


def effect(fn: Callable[..., None], *tensors: Tensor, writes: Sequence[int] = ()) -> None:
    """Calls `fn(*tensors)` now or, while recording, each time that the plan runs."""
    active = recorder.get()
    if active is None:
        fn(*tensors)
    else:
        active.call(fn, tensors, writes=writes)
