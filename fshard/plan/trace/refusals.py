"""Turns what torch raises on fake tensors into errors that give the user's line and a remedy."""

import contextlib
import linecache
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.overrides import patched
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.utils import torch_compat
from fshard.utils.errors import CannotRecordError, FshardError, is_user_file

TAKES_POINTERS = (
    "takes the address of a tensor's memory, as a raw Triton, C++ or ctypes kernel does, and jit "
    "records only torch's operators. Register it with torch.library.triton_op or custom_op."
)
_TAKES_VALUES = (
    "needs a tensor's values in Python, to branch on or to convert, and jit records without "
    "values. Use torch.where or a mask, pass the choice as a Python argument, or look at values "
    "with fshard.debug."
)
_NO_MEMORY = ("data pointer of", "data is not allocated yet")
_NO_NUMBER = ("unhashable type: non-nested SymInt", "format string passed to Sym")
_ABOUT_FAKES = (
    *("FakeTensor", "fake tensor", "meta tensor", "incompatible tensor"),
    *("SymInt", "SymFloat", "SymBool"),
)


class NeedsValuesError(RuntimeError):
    """A function of torch would read a tensor's memory directly."""


@contextlib.contextmanager
def explaining(f: Callable[..., Any], raised: Sequence[tuple[Any, Exception]]) -> Iterator[None]:
    """An error that `f` would also raise on real tensors is left as it is.

    `raised` gets the errors of torch's functions. If `f` catches one that real tensors would not
    have caused, it goes on along a path that it would not have taken. So that is refused too.
    """
    try:
        yield
    except FshardError:
        raise
    except Exception as error:
        func = next((func for func, x in raised if x is error), None)
        if (why := _reason(error, func)) is None:
            raise
        raise CannotRecordError(f"{_blame(error, f)} {why}") from error
    for func, caught in raised:
        if isinstance(caught, CannotRecordError):
            raise caught
        if _needs_values(caught):
            raise CannotRecordError(f"{_blame(caught, f)} {_reason(caught, func)}") from caught


def asked_whether_compiling(error: Exception) -> bool:
    """Whether it came through code that may have skipped a step because a compiler seemed to run.

    LongT5, for one, then leaves out a default mask that it goes on to use.
    """
    codes = (at.f_code for at, _ in traceback.walk_tb(error.__traceback__))
    names = (name for code in codes for name in code.co_names)
    asked = any(name.startswith("is_") and name.endswith("compiling") for name in names)
    return asked and isinstance(error, AttributeError | TypeError | UnboundLocalError)


def source_line(places: Iterable[tuple[FrameType, int]]) -> str:
    """The last of `places` that is in the user's code, with its text."""
    for at, line in reversed(list(places)):
        if is_user_file(filename := at.f_code.co_filename):
            return f"{filename}:{line}: `{linecache.getline(filename, line).strip()}`"
    return ""


def _needs_values(error: Exception) -> bool:
    kinds = torch_compat.DataDependentGuard | torch_compat.DynamicOutputShape | NeedsValuesError
    is_kind = isinstance(error, kinds | torch_compat.DataDependentOutput)
    return is_kind or any(words in str(error) for words in (*_NO_MEMORY, *_NO_NUMBER))


def _reason(error: Exception, func: Any) -> str | None:
    """`func` is the innermost function of torch, or the operator, that `error` came through."""
    text = str(error)
    is_foreign = func is None or isinstance(func, torch_compat.OPERATORS)
    if is_foreign and any(words in text for words in _NO_MEMORY):
        return TAKES_POINTERS
    if "HigherOrderOperator" in text:
        return (
            f"calls {func}, which jit cannot record. Of the operators that take a function or a "
            "kernel, it has torch.cond, flex_attention, and those made by torch.library.triton_op."
        )
    if _needs_values(error):
        return _TAKES_VALUES
    if "fake impl" in text or isinstance(error, torch_compat.UnsupportedOperator):
        return (
            "calls an operator whose result's shape is unknown without running it. Give it one "
            "with torch.library.register_fake."
        )
    if "on tensor with symbolic sizes" in text:
        return (
            "calls an operator that torch cannot record with a dynamic size (dropout under "
            "torch.func is one). Use fshard.grad, or leave this size out of `dynamic`."
        )
    if any(words in text for words in _ABOUT_FAKES):
        cause = text.strip().partition("\n")[0][:200]
        return f"cannot run on jit's fake tensors ({type(error).__name__}: {cause})."
    return None


def _blame(error: BaseException, f: Callable[..., Any]) -> str:
    line = source_line(traceback.walk_tb(error.__traceback__))
    return line or getattr(f, "__name__", "The function")


@contextlib.contextmanager
def refusing_printed_symbols(graph: GraphBuilder) -> Iterator[None]:
    """It raises at the end, since `logging` would swallow the error."""
    lines: list[str] = []

    def noting(real: Callable[[Any], str]) -> Callable[[Any], str]:
        def text(x: Any) -> str:
            caller = sys._getframe(2).f_code.co_filename
            if is_user_file(caller) and not graph.paused and x.node.shape_env is graph.env:
                symbols = torch_compat.raw_expression(x).free_symbols
                lines.extend(graph.items[symbol] for symbol in symbols & graph.items.keys())
            return real(x)

        return text

    with patched((kind, "__repr__", noting(kind.__repr__)) for kind in SYMBOLIC):
        yield
    if lines:
        raise CannotRecordError(
            f"{lines[0]}: under jit, `.item()` gives a symbol and not a number, and the function "
            "makes text of it. Return it, or log it on every call with fshard.debug."
        )
