"""Runs a function a second time as it ran the first, for `remat` without `jit`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fshard.sharding import is_array, is_inexact, local_tensor, pytree
from fshard.sharding.gather import gather_mode
from fshard.transforms._remat_saved import Policy, Saved
from fshard.transforms._remat_steps import Observer, Steps, differs
from fshard.utils import FshardError, deferred, dispatch, torch_compat
from fshard.utils.context_vars import set_context_var
from fshard.utils.rng_state import generator_states, set_generators

_DEVICES = ("cpu", "cuda")
_SUMS = 61
_replaying = ContextVar("fshard.replaying", default=False)


def is_replaying() -> bool:
    return _replaying.get()


class Replay:
    """Wraps `fn`. Each call after the first sees the generators, the autocast state and the
    tensors that `fn` overwrites as the first did, and leaves them as it found them."""

    def __init__(self, fn: Callable[..., Any], name: str, save: Policy | None) -> None:
        self._fn, self._name, self._saved = fn, name, Saved(save)
        self._generators = generator_states()
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in _DEVICES
            if kind == "cpu" or torch.cuda.is_initialized()
        ]
        self._gather_mode = gather_mode.get()
        self._overwritten: list[tuple[Tensor, Tensor]] = []
        self._steps = Steps()
        self._traces: list[Tensor] | None = None

    def __call__(self, *inputs: Tensor) -> Any:
        if self._traces is None:
            with _logging_writes(self._overwritten, self._steps.observer(inputs), self._saved.keep):
                result = self._fn(*inputs)
            self._traces = _traces(result)
            return result
        steps = Steps()
        try:
            with self._as_at_first(steps.observer(inputs)):
                result = self._fn(*inputs)
        except (RuntimeError, LookupError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise self._refusal(f"the error `{str(error).partition(chr(10))[0]}`") from error
        traces = _traces(result)
        with torch_compat.no_transforms():
            other = len(traces) != len(self._traces) or _any_differ(traces, self._traces)
            for outcome, flag in [("another result", other), *self._steps.differences(steps)]:
                deferred.raise_if(flag, self._refusal(outcome))
        return result

    def _refusal(self, outcome: str) -> FshardError:
        return FshardError(
            f"remat ran {self._name} again in backward and got {outcome}. Python state that it "
            "reads (an attribute, a cache, Python's `random`) must have changed after forward. "
            "Pass that state as an argument, or use jit."
        )

    @contextlib.contextmanager
    def _as_at_first(self, observe: Observer) -> Iterator[None]:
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
            stack.enter_context(_logging_writes(undo, observe, self._saved.replaying()))
            yield


@contextlib.contextmanager
def _logging_writes(
    log: list[tuple[Tensor, Tensor]], observe: Observer, run: dispatch.Handler
) -> Iterator[None]:
    """Logs each tensor from outside that is written within, with its contents beforehand."""
    ours: set[int] = set()

    def handle(op: Any, args: Any, kwargs: Any) -> Any:
        written = dispatch.written(op, args, kwargs)
        for x in written:
            if torch_compat.storage_id(x) not in ours and torch.Tag.inplace_view not in op.tags:
                log.append((x.data, x.clone()))
        result = run(op, args, kwargs)
        made = [y for y in dispatch.tensors_in(result) if y.layout == torch.strided]
        observe(op, [*args, *kwargs.values()], made)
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
    """A few sums for each tensor in `result`, to which every element adds, and then its norm."""
    bare = [torch_compat.layers(local_tensor(x))[-1] for x in pytree.leaves(result) if is_array(x)]
    with torch_compat.no_transforms(), torch.no_grad(), torch_compat.no_autocast():
        return [_trace(x) for x in bare if is_inexact(x) and x.numel()]


def _trace(x: Tensor) -> Tensor:
    flat = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).reshape(-1)
    wide, end = torch.promote_types(flat.dtype, torch.float32), len(flat) - len(flat) % _SUMS
    sums = flat[:end].view(-1, _SUMS).sum(0, dtype=wide)
    # Some GPU kernels round differently from run to run.
    slack = torch.linalg.vector_norm(flat, dtype=wide) * (2 * torch.finfo(flat.dtype).eps)
    return torch.cat([sums, flat[end:].to(wide), slack[None]])


def _any_differ(traces: Sequence[Tensor], others: Sequence[Tensor]) -> Tensor | bool:
    """On a GPU, a flag that has not been read."""
    found: Tensor | bool = False
    for a, b in zip(traces, others, strict=True):
        if a.shape != b.shape or a.dtype != b.dtype:
            return True
        slack = 0 if a.is_cpu else a[-1].nan_to_num(posinf=0)
        found = (differs(a, b) & ~((a - b).abs() <= slack)).any() | found
    return found
