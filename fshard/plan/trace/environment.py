"""All that holds while a function is recorded: fake tensors, our two modes, and a few flags."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fshard.core.context import recorder, set_context_var
from fshard.plan.trace import higher_order, refusals, stand_ins
from fshard.plan.trace.addresses import Addresses
from fshard.plan.trace.attention import Attention, MaskNeededError
from fshard.plan.trace.overrides import OverrideMode, patched, replaced
from fshard.plan.trace.refusals import refusing_printed_symbols
from fshard.plan.trace.repeated_heads import RepeatedHeads, RepeatsNeededError
from fshard.plan.trace.rng import recorded_generators
from fshard.plan.trace.tracer import Tracer
from fshard.utils import dispatch, torch_compat

lock = threading.RLock()
"""Held to record. The flags and patches are the process's, as is some state of fake tensors."""


class Shortcuts(NamedTuple):
    """What makes a better plan of most functions. One that they fail is recorded again without."""

    compiling: bool = True
    """Whether `torch.compiler.is_compiling()` is true, so that libraries skip checks of data."""
    grouping: bool = True
    """Whether attention takes key heads from before they were repeated."""
    ranging: bool = True
    """Whether masked attention runs as `fshard.plan.attention`'s operators."""

    def after(self, error: Exception) -> "Shortcuts":
        """Those for the next try. Raises `error` if none of them can have caused it."""
        if isinstance(error, RepeatsNeededError):
            return self._replace(grouping=False)
        if isinstance(error, MaskNeededError):
            return self._replace(ranging=False)
        if self.compiling and refusals.asked_whether_compiling(error):
            return self._replace(compiling=False)
        raise error


@contextlib.contextmanager
def recording(
    f: Callable[..., Any], tracer: Tracer, shortcuts: Shortcuts, *, symbolic: bool
) -> Iterator[None]:
    """The context in which to call `f`, so that `tracer` gets all that it does."""
    graph = tracer.graph
    with contextlib.ExitStack() as stack:
        stack.enter_context(recorded_generators(f))
        stack.callback(graph.retire_fakes)
        stack.enter_context(refusing_printed_symbols(graph))
        stack.enter_context(set_context_var(recorder, tracer))
        # Autocast's cache would carry real tensors into the recording, and fakes out of it.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        # torch logs a traceback for each error that it is about to raise anyway.
        loggers = torch_compat.fake_tensor_log, torch_compat.shapes_log
        stack.enter_context(replaced((logger, "disabled", True) for logger in loggers))
        if shortcuts.compiling:
            stack.enter_context(torch_compat.compiling())
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(patched([stand_ins.checks_of_data(graph)]))
        if symbolic:
            stack.enter_context(torch_compat.python_dispatcher())
        stack.enter_context(graph.fake_mode)
        stack.enter_context(dispatch.intercept(tracer.handle))
        stack.enter_context(_overriding(f, tracer, shortcuts))
        yield


@contextlib.contextmanager
def _overriding(f: Callable[..., Any], tracer: Tracer, shortcuts: Shortcuts) -> Iterator[None]:
    graph, mode = tracer.graph, OverrideMode()
    addresses = Addresses(graph)
    mode.overrides.update({**stand_ins.overrides(), **addresses.overrides()})
    mode.overrides.update(higher_order.overrides(graph, mode))
    if any(world.device.type == "meta" for world in tracer.worlds):
        mode.overrides.update(stand_ins.GPU_KERNELS)
    heads = RepeatedHeads(tracer.wrote, mode.overrides)
    if shortcuts.grouping:
        mode.overrides.update(heads.overrides())
    attention = Attention(graph, tracer.wrote, mode.overrides, heads, ranging=shortcuts.ranging)
    mode.overrides.update(attention.overrides())

    def check() -> None:
        addresses.check()
        heads.check()

    try:
        with refusals.explaining(f, mode.errors), mode:
            yield
    except Exception:
        check()  # If it finds a fault, that is the error's cause.
        raise
    finally:
        addresses.release()
    check()
    addresses.check_on_each_call()
