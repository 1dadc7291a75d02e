"""The libraries that only some flags and formats need."""

import importlib
from typing import Any

from fshard.utils.errors import FshardError


def extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FshardError(
            f"{purpose} needs {module}, which cannot be imported ({error}). "
            "In a clone of fshard, run: pip install '.[hf]'"
        ) from error
