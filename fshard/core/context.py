"""What is going on around the running code: a `jit` recording, or a gradient being taken."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

# What the rest of fshard needs to know about a `jit` recording in progress.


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


# Setting a context variable for the length of a block.


@contextlib.contextmanager
def set_context_var(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """With `reset`, an interrupt as `set` returned would lose the token, and leave `value` set."""
    before = variable.get()
    try:
        variable.set(value)
        yield
    finally:
        variable.set(before)


_differentiating = ContextVar("fshard.differentiating", default=False)


_nested = ContextVar("fshard.nested", default=False)


def is_differentiating() -> bool:
    """Whether this runs inside a function whose gradient fshard is taking."""
    return _differentiating.get()


def is_nested() -> bool:
    """Whether the gradient that fshard is taking will be differentiated in its turn."""
    return _nested.get()
