"""Places in Python's state, such as an item of a dict or a closure's cell.

A place is an owner, a `Kind` and a key. It is read and written without running any of the user's
code, so doing that has no side effects, and a subclass's own methods are passed over.
"""

import array
import collections
import contextlib
import ctypes
import functools
import numbers
import operator
import os
import pathlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fshard.core.layout import Layout
from fshard.sharding.sharded import Sharded


class _Missing:
    """What an empty place holds."""


MISSING: Any = _Missing
ATOMS = frozenset({str, bytes, int, float, bool, types.NoneType})
CONTAINERS = (collections.OrderedDict, dict, list, set, collections.deque)
BUFFERS = (np.ndarray, bytearray, array.array, ctypes.Array)
_NUMBERS = (numbers.Number, np.number)
_VALUES = (
    *(*_NUMBERS, np.bool_, np.dtype, np.str_, range, slice, frozenset, pathlib.PurePath, Layout),
    *(torch.device, torch.dtype, torch.layout, torch.memory_format),
)


def is_a(x: Any, kinds: type | tuple[type, ...]) -> bool:
    """`isinstance` would ask `x` for its `__class__`, which can run Python."""
    return issubclass(type(x), kinds)


def is_value(x: Any) -> bool:
    """Whether `x` cannot change, and an equal object would do as well."""
    if is_a(x, tuple):
        return all(map(is_value, x))
    return type(x) in ATOMS or x is MISSING or is_a(x, _VALUES)


def same(a: Any, b: Any) -> bool:
    """Whether two readings of a place are one object, or equal values."""
    if a is b or type(a) is not type(b):
        return a is b
    if (members := parts(a)) is not None:
        others: Any = parts(b)
        alike = len(members) == len(others)
        return alike and (
            all(map(operator.is_, members, others)) or all(map(same, members, others))
        )
    if is_a(a, _NUMBERS) and not is_a(a, int):
        return repr(a) == repr(b)  # Tells 0.0 from -0.0, and finds nan equal to nan.
    return is_value(a) and bool(a == b)


def parts(x: Any) -> tuple[Any, ...] | None:
    """What `x` holds, if it is an object that only ever holds the same things."""
    if type(x) is Sharded:
        return x.layout, x._local_tensor
    if type(x) is types.MethodType:
        return x.__func__, x.__self__
    if type(x) is types.BuiltinMethodType:
        return x.__qualname__, x.__self__
    return x if is_a(x, tuple) else None


def behind(proxy: Any) -> Any:
    """The object for which a `weakref.proxy` stands."""
    return proxy.__repr__.__self__


def leaves(x: Any) -> Iterator[Any]:
    """`x`, or the leaves of its `parts`."""
    if (members := parts(x)) is None:
        yield x
    for member in members or ():
        yield from leaves(member)


def is_record(x: Any) -> bool:
    """Whether `x` is nothing but its attributes, all of which a library may read unseen."""
    if hasattr(type(x), "__dataclass_fields__"):
        return not is_ours(x) and not is_a(x, torch.nn.Module)
    return type(x) is types.SimpleNamespace


def is_ours(x: Any) -> bool:
    """Whether `x` is an object of fshard's or an operator, which change only by caching."""
    return str(type(x).__module__).startswith(("fshard.", type(torch.ops.aten.add).__module__))


@functools.cache
def is_library(module: str) -> bool:
    """Whether a module is part of Python, torch or fshard. A user's `queue.py` is not."""
    package, generated = module.partition(".")[0], module.startswith("namedtuple_")
    if package in sys.stdlib_module_names:
        file = getattr(sys.modules.get(package), "__file__", None)
        return file is None or file.startswith(os.path.dirname(os.__file__))
    return package in ("torch", "fshard", "numpy", "optree", "sympy", "mpmath") or generated


def namespace(x: Any, _: object = None) -> Any:
    """The `__dict__` of an instance or a module."""
    base: Any = threading.local if isinstance(x, threading.local) else object
    return base.__getattribute__(x, "__dict__")


def contents(x: Any, _: object = None) -> tuple[Any, ...]:
    """A snapshot of a container or an array. A dict gives its keys and then its values."""
    if is_a(x, BUFFERS):
        found = np.asarray(x)
        return found.shape, found.dtype, found.tobytes()
    base = _base(x)
    return (*base.keys(x), *base.values(x)) if is_a(x, dict) else (*base.__iter__(x),)


def as_dict(snapshot: tuple[Any, ...]) -> dict[Any, Any]:
    """The dict whose `contents` these are."""
    count = len(snapshot) // 2
    return dict(zip(snapshot[:count], snapshot[count:], strict=True))


def _base(x: Any) -> Any:
    cls = type(x)
    return cls if cls in CONTAINERS else next(base for base in CONTAINERS if issubclass(cls, base))


def _refill(x: Any, _: object, snapshot: tuple[Any, ...]) -> None:
    if is_a(x, BUFFERS):
        shape, dtype, data = snapshot
        np.asarray(x)[...] = np.frombuffer(data, dtype).reshape(shape)
        return
    _base(x).clear(x)
    if is_a(x, dict):
        for key, value in as_dict(snapshot).items():
            _set_item(x, key, value)
    else:
        (set.update if is_a(x, set) else _base(x).extend)(x, snapshot)


def _set_item(x: Any, key: Any, value: Any) -> None:
    if value is not MISSING:
        _base(x).__setitem__(x, key, value)
    elif dict.__contains__(x, key):
        _base(x).__delitem__(x, key)


def _get_index(x: Any, index: int) -> Any:
    return list.__getitem__(x, index) if -len(x) <= index < len(x) else MISSING


def _set_member(cls: type, name: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(cls, name, value)
    elif name in vars(cls):
        type.__delattr__(cls, name)


def _get_slot(x: Any, slot: Any) -> Any:
    try:
        return slot.__get__(x)
    except (AttributeError, ValueError):
        return MISSING


def _set_slot(x: Any, slot: Any, value: Any) -> None:
    if value is not MISSING:
        slot.__set__(x, value)
        return
    with contextlib.suppress(AttributeError):
        slot.__delete__(x)


def _set_tail(x: list[Any], start: int, members: tuple[Any, ...]) -> None:
    list.__setitem__(x, slice(start, None), members)


class Kind(NamedTuple):
    """`read(owner, key)`, and `write(owner, key, value)` where that is possible."""

    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None] | None = None


ITEM = Kind(lambda x, key: dict.get(x, key, MISSING), _set_item)
"""An item of a dict. Globals and the attributes of instances are such items."""
HAS_KEY = Kind(dict.__contains__)
INDEX = Kind(_get_index)
LENGTH = Kind(lambda x, _: _base(x).__len__(x))
CONTENTS = Kind(contents, _refill)
TAIL = Kind(lambda x, start: tuple(list.__getitem__(x, slice(start, None))), _set_tail)
"""What a list holds from some index on."""
NAMESPACE = Kind(namespace)
MEMBER = Kind(lambda cls, name: cls.__dict__.get(name, MISSING), _set_member)
"""An attribute of a class."""
SLOT = Kind(_get_slot, _set_slot)
"""A field in C, whose descriptor is the key: one of `__slots__`, or the contents of a cell."""
CELL = Kind(lambda function, index: function.__closure__[index])
VARIABLE = Kind(lambda variable, _: variable.get(MISSING))
MODE = Kind(lambda module, _: module.training)
"""Whether a scripted module is training, which it keeps in C++."""
REFLECTIONS = (HAS_KEY, INDEX, LENGTH, NAMESPACE)
"""These change only with some other place."""
OF_MANY = (INDEX, LENGTH, CONTENTS)
"""These may depend on a write to any place in their container."""
WITHIN_CONTENTS = (ITEM, HAS_KEY, TAIL, *OF_MANY)
