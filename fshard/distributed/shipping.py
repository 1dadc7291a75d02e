"""Pickling work for new processes, and their results, wherever the work was defined."""

import contextlib
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
from types import CodeType
from typing import Any

import cloudpickle


def pack_work(work: object) -> bytes:
    """Functions and classes go by name if a new process can import them, and otherwise by value."""
    if _main_is_importable():
        with contextlib.suppress(pickle.PicklingError, AttributeError):  # A lambda, or a closure.
            return pickle.dumps(({}, work))
    # A notebook's cells are in no file. Tracebacks find their lines only in this cache.
    cells = {name: x for name, x in linecache.cache.copy().items() if x[1:2] == (None,)}
    return _WorkPickler.dumps((cells, work))


def unpack_work(packed: bytes) -> Any:
    cells, work = pickle.loads(packed)
    linecache.cache.update(cells)
    return work


def pack_result(result: object) -> bytes:
    """For `pickle.loads`, in the process that packed the work."""
    return _ResultPickler.dumps(result)


class _WorkPickler(cloudpickle.Pickler):  # type: ignore[misc]
    @classmethod
    def dumps(cls, value: object) -> bytes:
        file = io.BytesIO()
        cls(file).dump(value)
        return file.getvalue()

    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, CodeType):  # cloudpickle would drop the name of its file or cell.
            return marshal.loads, (marshal.dumps(x),)
        return super().reducer_override(x)


class _ResultPickler(_WorkPickler):
    def reducer_override(self, x: Any) -> Any:
        # Sent back by value, a class would overwrite its original's methods with copies that no
        # longer see the notebook's variables.
        if isinstance(x, type) and x.__module__ == "__main__":
            return _original, (x.__qualname__, cloudpickle.dumps(x))
        return super().reducer_override(x)


def _original(name: str, copy: bytes) -> Any:
    try:
        return pkgutil.resolve_name(f"__main__:{name}")
    except (AttributeError, ValueError):  # It was defined within a function.
        return pickle.loads(copy)


def _main_is_importable() -> bool:
    """Whether a spawned process runs the main module again. It never runs a package's."""
    main = sys.modules["__main__"]
    name = getattr(getattr(main, "__spec__", None), "name", "")
    return hasattr(main, "__file__") and name.rpartition(".")[2] != "__main__"
