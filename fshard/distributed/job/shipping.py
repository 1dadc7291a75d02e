"""Pickling work for new processes, and their results, wherever the work was defined."""

import contextlib
import io
import linecache
import marshal
import pickle
import pkgutil
import sys
from collections.abc import Iterator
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


@contextlib.contextmanager
def spawning() -> Iterator[None]:
    """Keeps new processes from running the `__file__` of an interactive session."""
    names = vars(sys.modules["__main__"])
    hidden = {"__file__": names.pop("__file__")} if "__file__" in names and _is_session() else {}
    try:
        yield
    finally:
        names.update(hidden)


def _is_session() -> bool:
    """Editors set `__file__` in a kernel, and Python does when it reads standard input."""
    names = vars(sys.modules["__main__"])
    return "get_ipython" in names or names.get("__file__", "<stdin>") == "<stdin>"


def _main_is_importable() -> bool:
    """Whether a spawned process runs the main module again. It never runs a package's."""
    name = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    return not _is_session() and name.rpartition(".")[2] != "__main__"
