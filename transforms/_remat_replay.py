"""Runs a function a second time as it ran the first, for `remat` without `jit`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fshard.sharding import is_array, local_tensor, pytree
from fshard.sharding.gather import gather_mode
from fshard.transforms._common import set_context_var
from fshard.utils import FshardError, dispatch, torch_compat
from fshard.utils.rng_state import generator_states, set_generators

_DEVICES = ("cpu", "cuda")
_replaying = ContextVar("fshard.replaying", default=False)


def is_replaying() -> bool:
    return _replaying.get()


class Replay:
    """Wraps `fn`. Each call after the first sees the generators, the autocast state and the
    tensors that `fn` overwrites as the first did, and leaves them as it found them."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        self._fn, self._name = fn, name
        self._generators = generator_states()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in _DEVICES
            if kind == "cpu" or torch.cuda.is_initialized()
        ]
        self._gather_mode = gather_mode.get()
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._traces: list[Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self._traces is None:
            with _logging_writes(self._overwritten):
                result = self._fn(*inputs)
            self._traces = _traces(result)
            return result
        try:
            with self._as_at_first():
                result = self._fn(*inputs)
                traces = _traces(result)
        except (RuntimeError, LookupError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise self._refusal(f"the error `{str(error).partition(chr(10))[0]}`") from error
        if len(traces) != len(self._traces) or not all(map(_alike, traces, self._traces)):
            raise self._refusal("another result")
        return result

    def _refusal(self, outcome: str) -> FshardError:
        return FshardError(
            f"remat ran {self._name} again in backward and got {outcome}. Python state that it "
            "reads (an attribute, a cache, Python's `random`) must have changed after forward. "
            "Pass that state as an argument, or use jit."
        )

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(set_generators, generator_states())
            set_generators(self._generators)
            undo: list[tuple[Tensor, Tensor]] = []
            stack.callback(_restore, undo)
            with torch_compat.no_transforms(), torch.no_grad():
                undo += [(x, x.clone()) for x, _ in self._overwritten]
            _restore(self._overwritten)
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            stack.enter_context(set_context_var(gather_mode, self._gather_mode))
            stack.enter_context(set_context_var(_replaying, True))
            stack.enter_context(_logging_writes(undo))
            yield


@contextlib.contextmanager
def _logging_writes(log: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Logs each tensor from outside that is written within, with its contents beforehand."""
    ours: set[int] = set()

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        written = dispatch.written(op, args, kwargs)
        for x in written:
            if torch_compat.storage_id(x) not in ours and torch.Tag.inplace_view not in op.tags:
                log.append((x.data, x.clone()))
        result = op(*args, **kwargs)
        made = [y for y in dispatch.tensors_in(result) if y.layout == torch.strided]
        if not op.is_view or op is torch.ops.aten.lift_fresh.default:
            ours.update(torch_compat.storage_id(y) for y in made if id(y) not in map(id, written))
        return result

    # Whether a cast is cached changes which tensors are saved, so neither run may use the cache.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with dispatch.intercept(handle):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _restore(log: Sequence[tuple[Tensor, Tensor]]) -> None:
    with torch_compat.no_transforms(), torch.no_grad():
        for x, contents in reversed(log):
            x.data.copy_(contents)


def _traces(result: Any) -> list[Tensor]:
    """A few numbers for each tensor in `result`, that almost any change to it would move."""
    bare = [torch_compat.layers(local_tensor(x))[-1] for x in pytree.leaves(result) if is_array(x)]
    with torch_compat.no_transforms(), torch.no_grad():
        flats = [x.reshape(-1) for x in bare if x.is_floating_point() and x.numel()]
        return [torch.cat([x[:: len(x) // 61 + 1], x.abs().mean()[None]]) for x in flats]


def _alike(a: Tensor, b: Tensor) -> bool:
    # Some GPU kernels round differently from run to run.
    slack = 0 if a.is_cpu else 8 * torch.finfo(a.dtype).eps
    with torch_compat.no_transforms():
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        return torch.allclose(a, b, slack, slack and slack * float(a[-1].nan_to_num()), True)
