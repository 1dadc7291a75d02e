"""Our errors and warnings, the words that they share, and the user's line that they point to."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Mapping
from types import FrameType

import torch

USE_LAZY = "Or run without jit: fshard.fsdp(f, lazy=True) takes any function, in bounded memory."


class FshardError(Exception):
    """Base of every error that fshard raises."""


class CannotRecordError(FshardError):
    """`jit` cannot record a function that would run without it. `cause` says why."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.cause} {USE_LAZY}"


class OverBudgetError(FshardError):
    """No plan fits in `budget` bytes. `least` is the smallest budget that one does fit in, and
    `cause` says what takes that memory."""

    def __init__(self, budget: float, least: int, cause: str) -> None:
        super().__init__(budget, least, cause)
        self.budget, self.least, self.cause = budget, least, cause

    def __str__(self) -> str:
        return (
            f"No plan fits in memory={self.budget:.0f} ({size(self.budget)}). The least that fits "
            f"is memory={self.least} ({size(self.least)}). {self.cause}\nRaise the budget, shorten "
            "the batch, accumulate, donate or offload the arguments, or shard over more ranks. On "
            "a GPU, you can also give the Schedule more host_memory for activations."
        )


class FshardWarning(UserWarning):
    """A program runs, but perhaps not as it was meant to."""


class PeerError(FshardError):
    """Another rank has failed, is late or has ended. The message says which, and why."""


class PeerLostError(PeerError):
    """A rank did not answer. `peer` is its number, if that is known."""

    def __init__(self, message: str, peer: int | None = None, *, late: bool = False) -> None:
        super().__init__(message)
        self.peer, self.late = peer, late


class RankError(FshardError):
    """A process started by `launch` failed.

    The message holds that rank's traceback. `brief` holds the cause alone if the rank raised an
    error of ours or was killed, and is `None` otherwise. `terminated` is set if SIGTERM ended it.
    """

    def __init__(self, message: str, brief: str | None = None, *, terminated: bool = False) -> None:
        super().__init__(message)
        self.brief, self.terminated = brief, terminated


def leaf(path: str) -> str:
    """How a message refers to the leaf at `path`."""
    return f'leaf "{path}"' if path else "the tensor"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def size(nbytes: float) -> str:
    """A count of bytes, as in "1.5 GiB"."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.1f} TiB"


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first few of `names`, and how many more there are."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def differences(wanted: Mapping[str, object], found: Mapping[str, object]) -> str:
    """What to say after "It" of how `found` differs, if at all. Values are shapes, or the like."""
    parts = {
        "lacks": [f'"{name}"' for name in wanted if name not in found],
        "has the extra": [f'"{name:.200}"' for name in found if name not in wanted],
        "has": [
            f'"{name}" as {found[name]} instead of {x}'
            for name, x in wanted.items()
            if found.get(name, x) != x
        ],
    }
    return "; ".join(f"{words} {listing(some, 20)}" for words, some in parts.items() if some)


_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_CALLERS = tuple(os.path.join(_PACKAGE, name, "") for name in ("cli", "testing"))
_LIBRARIES = (
    os.path.join(_PACKAGE, ""),
    os.path.join(os.path.realpath(os.path.join(_PACKAGE, "transforms")), ""),
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    "<frozen",
)


def is_user_file(filename: str) -> bool:
    """Whether a file lies outside torch and fshard's engine. Our commands use it as users do."""
    return filename.startswith(_CALLERS) or not filename.startswith(_LIBRARIES)


def user_frame(innermost: FrameType | None = None) -> str:
    """`file:line` of the innermost running frame that is the user's, by default in this thread."""
    stack = traceback.walk_stack(innermost or sys._getframe())
    places = ((at.f_code.co_filename, line) for at, line in stack)
    return next((f"{name}:{line}" for name, line in places if is_user_file(name)), "")


def warn(message: str) -> None:
    """Issues an `FshardWarning` at the user's line."""
    files = (at.f_code.co_filename for at, _ in traceback.walk_stack(sys._getframe()))
    level = next((i for i, name in enumerate(files, 1) if is_user_file(name)), 2)
    warnings.warn(message, FshardWarning, stacklevel=level)
