"""What is going on around the running code: a `jit` recording, or a gradient being taken."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fshard.core.mesh import Mesh


class TensorMeta(NamedTuple):
    """A contiguous tensor that has not been computed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Recorder(Protocol):
    """What the rest of fshard needs of a `jit` recording in progress."""

    adjoints: list[str]
    """The plain collectives whose operands autograd tracks, and those that backward has undone."""
    forced_adjoints: frozenset[str]
    """Those that it must track or undo, since another rank does."""
    collectives: int
    """How many plain collectives have been given a number."""

    def call(
        self,
        target: Any,
        tensors: Sequence[Tensor],
        results: Sequence[TensorMeta] = (),
        writes: Sequence[int] = (),
    ) -> list[Tensor]:
        """Records `target(*tensors)` as one step, without looking inside."""

    def mark(self, mark: Any, tensors: Sequence[Tensor]) -> None:
        """Records something about `tensors` for the check of axes. No plan keeps it."""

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
        """Records `[body(row) for row in rows]`, with one subgraph for those that run alike.

        `body` may run only once for rows of one shape. Guards do not watch fshard's own code, so
        whatever that code changes in Python, a second run must leave as it is.
        """


recorder: ContextVar[Recorder | None] = ContextVar("fshard.recorder", default=None)


def effect(fn: Callable[..., None], *tensors: Tensor, writes: Sequence[int] = ()) -> None:
    """Calls `fn(*tensors)` now or, while recording, each time that the plan runs."""
    active = recorder.get()
    if active is None:
        fn(*tensors)
    else:
        active.call(fn, tensors, writes=writes)


class Microbatch(Protocol):
    """How `accumulate` gets at a microbatch's gradients before they are reduced."""

    def gather(self, leaves: Sequence[Any], how: Callable[..., Any]) -> Any:
        """Takes the place of `how(leaves)`, which gathers `Sharded` leaves."""

    def note_derived(self, shard: Tensor, source: Tensor) -> None:
        """Is told that `shard` is `source`, cast or fetched."""

    def masked(self, x: Tensor) -> Tensor:
        """`x`, with a backward that sees its cotangent before that passes to other ranks."""


class RanCollective(NamedTuple):
    """A plain collective of a forward pass. It has a token if backward can reach it."""

    mesh: Mesh
    name: str
    token: Tensor | None


@dataclass(frozen=True, eq=False)
class GradContext:
    """The gradient that fshard is taking, as the code within its function must see it.

    The user's function stands between the two, so this cannot be passed as an argument.
    """

    active: bool = False
    nested: bool = False
    """Whether this gradient will be differentiated in its turn."""
    anchor: Tensor | None = None
    """One of its inputs. Backward runs every node that leads to it."""
    collective_logs: tuple[list[RanCollective], ...] = ()
    """One for each gradient whose forward pass is running."""
    lazy_calls: list[Any] | None = None
    """The lazy calls so far, which end together with the backward pass."""
    microbatch: Microbatch | None = None
    on_local: Callable[[frozenset[str]], None] = lambda axes: None
    """Is told of the axes that `local=` leaves ungathered, before anything is sent."""
    recomputing: bool = False
    """Whether `remat` is running a function again."""


grad_context = ContextVar("fshard.grad_context", default=GradContext())  # noqa: B039 (it is frozen)


def changed_grad_context(**changes: Any) -> contextlib.AbstractContextManager[None]:
    return set_context_var(grad_context, replace(grad_context.get(), **changes))


def is_differentiating() -> bool:
    """Whether this runs inside a function whose gradient fshard is taking."""
    return grad_context.get().active


@contextlib.contextmanager
def set_context_var(variable: ContextVar[Any], value: object) -> Iterator[None]:
    """Sets `variable` for the length of a block.

    With `reset`, an interrupt as `set` returned would lose the token, and leave `value` set.
    """
    before = variable.get()
    try:
        variable.set(value)
        yield
    finally:
        variable.set(before)
