"""Our errors, and the words that they share."""

import os
import sys
from collections.abc import Iterable
from types import FrameType

import torch


class FshardError(Exception):
    """Base of every error that fshard raises."""


class PeerError(FshardError):
    """Another rank did not answer: it is late, has failed or has ended."""


class RankError(FshardError):
    """A process started by `launch` failed.

    The message holds that rank's traceback. `brief` holds the cause alone if the rank raised an
    error of ours or was killed, and is `None` otherwise.
    """

    def __init__(self, message: str, brief: str | None = None) -> None:
        super().__init__(message)
        self.brief = brief


def leaf(path: str) -> str:
    """How a message refers to the leaf at `path`."""
    return f'leaf "{path}"' if path else "the tensor"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def listing(names: Iterable[object], most: int = 8) -> str:
    """The first few of `names`, and how many more there are."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = (
    *(os.path.join(_PACKAGE, part, "") for part in ("core", "plan", "transforms", "interop")),
    os.path.join(_PACKAGE, "optim", ""),
    os.path.join(_PACKAGE, "tree.py"),
    os.path.join(os.path.realpath(os.path.join(_PACKAGE, "transforms")), ""),
    os.path.join(os.path.dirname(torch.__file__), ""),
    os.path.join(os.path.dirname(os.__file__), "contextlib.py"),
    "<frozen",
)


def is_users(filename: str) -> bool:
    """Whether a file lies outside torch and fshard's engine."""
    return not filename.startswith(_LIBRARIES)


def users_line() -> str:
    """`file:line` of the innermost running frame that is the user's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""
