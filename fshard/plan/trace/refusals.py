"""Turns what torch raises on fake tensors into errors that give the user's line and a remedy."""

import contextlib
import linecache
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fshard.plan.ir.graph import Op
from fshard.utils import USE_LAZY, FshardError, is_user_file, torch_compat, warn

_NEEDS_DATA = (
    *(".numpy() is not supported", "data pointer of", "unhashable type: non-nested SymInt"),
    *("data is not allocated yet", "format string passed to Sym"),
)
_ABOUT_FAKES = ("FakeTensor", "fake tensor", "SymInt", "SymFloat", "SymBool", "incompatible tensor")
_OURS = os.path.dirname(os.path.dirname(__file__)), torch_compat.__file__


@contextlib.contextmanager
def explaining(f: Callable[..., Any]) -> Iterator[None]:
    """An error that `f` would also raise on real tensors is left as it is."""
    try:
        yield
    except FshardError:
        raise
    except Exception as error:
        if (why := _reason(error)) is None:
            raise
        raise FshardError(f"{_blame(error, f)} {why}") from error


def asked_whether_compiling(error: Exception) -> bool:
    """Whether it came through code that may have skipped a step because a compiler seemed to run.

    LongT5, for one, then leaves out a default mask that it goes on to use.
    """
    codes = (at.f_code for at, _ in traceback.walk_tb(error.__traceback__))
    names = (name for code in codes for name in code.co_names)
    return any(name.startswith("is_") and name.endswith("compiling") for name in names)


def _reason(error: Exception) -> str | None:
    text, needs_data = str(error), torch_compat.DataDependentGuard | torch_compat.DynamicOutputShape
    needs_data |= torch_compat.DataDependentOutput
    if isinstance(error, needs_data) or any(words in text for words in _NEEDS_DATA):
        return (
            "needs a tensor's values in Python, to branch on or to convert, and jit records "
            "without values. Use torch.where or a mask, pass the choice as a Python argument, or "
            f"look at values with fshard.debug. {USE_LAZY}"
        )
    if "fake impl" in text or isinstance(error, torch_compat.UnsupportedOperator):
        return (
            "calls an operator whose result's shape is unknown without running it. Give it one "
            f"with torch.library.register_fake. {USE_LAZY}"
        )
    if "on tensor with symbolic sizes" in text:
        return (
            "calls an operator that torch cannot record with a dynamic size (dropout under "
            "torch.func is one). Use fshard.grad, or leave this size out of `dynamic`."
        )
    innermost = traceback.extract_tb(error.__traceback__)[-1].filename
    if innermost.startswith(_OURS) or any(words in text for words in _ABOUT_FAKES):
        cause = text.strip().partition("\n")[0][:200]
        return f"cannot run on jit's fake tensors ({type(error).__name__}: {cause}). {USE_LAZY}"
    return None


def _blame(error: BaseException, f: Callable[..., Any]) -> str:
    places = [(at.f_code.co_filename, line) for at, line in traceback.walk_tb(error.__traceback__)]
    for filename, line in reversed(places):
        if is_user_file(filename):
            return f"{filename}:{line}: `{linecache.getline(filename, line).strip()}`"
    return getattr(f, "__name__", "The function")


def warn_of_unused_items(ops: Sequence[Op]) -> None:
    """A number that the plan never reads was taken for Python's sake, which got only a symbol."""
    items = [op for op in ops if op.target is torch.ops.aten._local_scalar_dense.default]
    read = {value for op in ops for value in op.reads} if items else ()
    for op in items:
        if op.outs and op.outs[0] not in read and "site-packages" not in op.line:
            warn(
                f"{op.line}: under jit, this gives a symbol and not a number, once, and nothing "
                "computes with it. To print or log a value on every call, use fshard.debug."
            )
            return
