"""The programs in `examples/`, as modules."""

import importlib
import sys
from pathlib import Path

FOLDER = str(Path(__file__).parents[2] / "examples")


def example(name):
    sys.path.insert(0, FOLDER)
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(FOLDER)
