"""Which line of the user's code is running."""

import os
import sys
import traceback
import warnings

import torch

from fshard.utils.errors import FshardWarning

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


def user_frame() -> str:
    """`file:line` of the innermost running frame that is the user's."""
    places = ((at.f_code.co_filename, line) for at, line in traceback.walk_stack(sys._getframe()))
    return next((f"{name}:{line}" for name, line in places if is_user_file(name)), "")


def warn(message: str) -> None:
    """Issues an `FshardWarning` at the user's line."""
    files = (at.f_code.co_filename for at, _ in traceback.walk_stack(sys._getframe()))
    level = next((i for i, name in enumerate(files, 1) if is_user_file(name)), 2)
    warnings.warn(message, FshardWarning, stacklevel=level)
