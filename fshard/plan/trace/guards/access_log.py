"""The places in Python's state that a recording has read or written.

Only objects that are older than the recording matter, since the next call would make the others
again. The garbage collector tells the two apart: it is paused, so whatever is new stays in its
youngest generation.
"""

import collections
import ctypes
import dataclasses
import functools
import gc
import itertools
import operator
import queue
import random
import re
import sys
import threading
import types
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fshard.plan.trace.guards import places
from fshard.plan.trace.guards.places import (
    ATOMS,
    BUFFERS,
    CONTAINERS,
    MISSING,
    Kind,
    is_a,
    is_library,
)
from fshard.sharding.sharded import Sharded
from fshard.utils.rng_state import default_generators

_VIEWS = (types.MappingProxyType, *map(type, ({}.keys(), {}.values(), {}.items())))
_VIEWS += tuple(type(view(collections.OrderedDict())) for view in (dict.keys, dict.values))
_FIELD = type(vars(collections.namedtuple("Pair", "x"))["x"])
_CELL = vars(types.CellType)["cell_contents"]
_MOVING = ("get_state", "set_state", "manual_seed", "seed", "get_offset", "set_offset")
"""The methods of a generator that a recording would have to repeat. No mode or patch sees them."""
_SOURCES = (
    *(random.Random, queue.SimpleQueue),
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
)
"""A step may make one of these, and then draw from it. Like an iterator, it moves on unseen."""
_WHOLE = (places.CONTENTS, None)
_WATCHED = (
    *("torch.nn.modules.", "torch.nn.utils.", "torch.optim.", "torch.distributions.", "torch.ao."),
    *("os.", "collections.", "copy.", "argparse.", "configparser.", "queue.", "threading."),
    *("weakref.", "multiprocessing.sharedctypes.", "fshard.cli."),
)
"""The parts of libraries that hold a user's settings."""


@functools.cache
def is_watched(module: str) -> bool:
    """Whether the instructions of a module are followed. Other code is taken to keep no state."""
    return not is_library(module) or f"{module}.".startswith(_WATCHED)


def runs_watched(f: Any) -> bool:
    f = f.__func__ if type(f) is types.MethodType else f
    return type(f) is types.FunctionType and is_watched(f.__globals__.get("__name__", ""))


@dataclasses.dataclass(slots=True, eq=False)
class Unknown:
    """A value that was not followed. It is what `code` returns, or may hold `parts`."""

    code: types.CodeType | None = None
    parts: Sequence[Any] = ()


class Access(NamedTuple):
    """The first use of a place, and what was there before it."""

    before: Any
    is_write: bool
    line: str
    name: Any


@dataclasses.dataclass(slots=True, eq=False)
class Entry:
    owner: Any
    birth: int | None
    """The id whose generation tells the owner's age. The collector does not track every object."""
    accesses: dict[tuple[Kind, Any], Access] = dataclasses.field(default_factory=dict)
    advanced_at: str = ""
    """Where an iterator was used. Its position cannot be read."""


class Observation(NamedTuple):
    """What a recording did to older objects."""

    entries: dict[int, Entry]
    """By the id of the owner."""
    reached: dict[int, Any]
    """The name of each object that was found at one of those places."""
    young: Collection[int]
    lost_track: str
    """Why there may be more, if there may."""

    def is_old(self, x: Any) -> bool:
        known = gc.is_tracked(x) or id(x) in self.reached or id(x) in self.entries
        return known and id(x) not in self.young

    def name(self, owner: Any, access: Access) -> str:
        """How a message refers to a place."""
        name = self.reached.get(id(owner)) if access.name is None else access.name
        return f"a {type(owner).__name__}" if name is None else f"`{name}`"


class AccessLog:
    """Takes down each place at its first use.

    A value *escapes* when it goes where it cannot be followed, such as into a function in C. A
    container or a dataclass is then taken to be read whole. Any other object becomes a *suspect*:
    reading `.name` of an unknown value counts as reading it of every suspect that has it.
    """

    def __init__(self, *, of_part: bool = False) -> None:
        if not of_part:
            gc.collect(0)
        self._older = {id(x): x for x in gc.get_objects(0)} if of_part else {}
        """To collect these would make them old to the log of the whole recording, too."""
        self._part: AccessLog | None = None
        self.line = self.moved_generator_at = ""
        self._promoted: set[int] = set()
        self._entries: dict[int, Entry] = {}
        self._cells: list[tuple[types.FrameType, str, Access]] = []
        self._suspects: dict[int, Any] = {}
        self._asked: dict[tuple[str, bool], int] = {}
        self._lent: dict[type, dict[int, tuple[Any, set[str]]]] = {}
        self._lost_track = ""

    def before_collection(self, phase: str, _: object) -> None:
        """A callback for the collector, which the step may run by hand."""
        if phase == "start":
            self._promoted.update(map(id, gc.get_objects(0)))

    def begin_part(self) -> None:
        """Also takes down what follows in a log of its own, to which all that exists now is old."""
        self._part = AccessLog(of_part=True)
        self._asked.clear()
        for lent in self._lent.values():
            for _, names in lent.values():
                names.clear()

    def end_part(self) -> Observation:
        part, self._part = self._part, None
        assert part is not None
        part._lost_track = self._lost_track
        return part.close((), [self._suspects])

    def give_up(self, reason: str) -> None:
        self._lost_track = self._lost_track or f"{reason}, at {self.line},"

    def _entry(self, owner: Any) -> Entry:
        if (entry := self._entries.get(id(owner))) is None:
            birth = id(owner) if gc.is_tracked(owner) else None
            entry = self._entries[id(owner)] = Entry(owner, birth)
            if is_a(owner, torch.jit.ScriptModule):
                self.note(owner, places.MODE, name="training")
        return entry

    def note(
        self, owner: Any, kind: Kind, key: Any = None, *, write: bool = False, name: Any = None
    ) -> Any:
        """Notes the use of a place, and returns what it holds."""
        if self._part is not None:
            self._part.note(owner, kind, key, write=write)
        found, entry = kind.read(owner, key), self._entry(owner)
        accesses = entry.accesses
        if (kind, key) in accesses or (_WHOLE in accesses and kind in places.WITHIN_CONTENTS):
            return found
        written = kind in places.OF_MANY and any(x.is_write for x in accesses.values())
        if written or (accesses and kind is places.CONTENTS):
            accesses[_WHOLE] = Access(_first_contents(entry), False, self.line, None)
        elif not (kind is places.HAS_KEY and (places.ITEM, key) in accesses):
            accesses[kind, key] = Access(found, write, self.line, name)
        return found

    def item(self, x: Any, key: Any, *, write: bool = False) -> Any:
        return self.note(x, places.ITEM, key, write=write, name=key)

    def cell(self, frame: types.FrameType, name: str, value: Any, *, write: bool) -> None:
        if self._part is not None:
            self._part.cell(frame, name, value, write=write)
        self._cells.append((frame, name, Access(value, write, self.line, name)))

    def append(self, x: list[Any]) -> None:
        """To append to a list is not to read it."""
        if self._part is not None:
            self._part.look_at(x)
        if not (accesses := self._entry(x).accesses):
            self.note(x, places.TAIL, list.__len__(x), write=True)
        elif next(iter(accesses))[0] is not places.TAIL:
            self.look_at(x)

    def namespace(self, x: Any) -> dict[str, Any]:
        if self._part is not None:
            self._part.namespace(x)
        found: dict[str, Any] = self.note(x, places.NAMESPACE)
        if id(found) not in self._entries:  # It may be made just now, but is as old as `x`.
            self._entry(found).birth = self._entry(x).birth
        return found

    def inherited(self, classes: Sequence[type], name: str, *, noted: bool = True) -> Any:
        """The attribute of the first of `classes` that has it."""
        for cls in classes:
            if noted and not _is_fixed(cls):
                self.note(cls, places.MEMBER, name, name=name)
            if name in (members := cls.__dict__):
                return members[name]
        return MISSING

    def attribute(self, x: Any, name: str, *, write: bool = False) -> tuple[Any, Any, type | None]:
        """What is stored for `x.name`, and the instance and class to bind it to, if any."""
        cls = type(x)
        if cls is Unknown:
            self.escape(x)
            self.ask_suspects(name, optional=write or name == "__dict__")
            return Unknown(), None, None
        if cls is super:
            instance, cls = x.__self__, x.__self_class__
            later = cls.__mro__[cls.__mro__.index(x.__thisclass__) + 1 :]
            return self.inherited(later, name), None if instance is cls else instance, cls
        if cls is torch.Generator and name in _MOVING and x in default_generators():
            self.moved_generator_at = self.line
        if name == "__class__":
            return cls, None, None
        for original, names in self._lent[cls].values() if cls in self._lent else ():
            if original is not x and name not in names:  # `x` may be its copy.
                names.add(name)
                self.escape(self.attribute(original, name)[0])
        has_dict = _has_namespace(x)
        if name == "__dict__" and has_dict:
            return self.namespace(x), None, None
        shared = self.inherited(cls.__mro__, name, noted=not write)
        if type(shared) is _FIELD or (
            type(shared) is types.MemberDescriptorType and places.parts(x)
        ):
            return shared.__get__(x), None, None
        if type(shared) is types.MemberDescriptorType or _is_plain_getter(x, name):
            return self.note(x, places.SLOT, shared, write=write, name=name), None, None
        if hasattr(type(shared), "__set__"):
            return shared, x, cls
        if issubclass(cls, type):
            if write:
                self.note(x, places.MEMBER, name, write=True, name=name)
            if (own := self.inherited(x.__mro__, name)) is not MISSING:
                return own, None, x
        elif has_dict:
            unshadowed = _is_fixed(x) or (shared is not MISSING and issubclass(cls, Tensor))
            if unshadowed and not write:
                own = places.namespace(x).get(name, MISSING)
            else:
                own = self.item(self.namespace(x), name, write=write)
            if own is not MISSING:
                return own, None, None
        return shared, x, cls

    def ask_suspects(self, name: str, *, optional: bool = False) -> None:
        """Notes that `.name` is used of an unknown value. If optional, its absence counts too."""
        start = self._asked.get((name, optional), 0)
        self._asked[name, optional] = len(self._suspects)
        for x in list(itertools.islice(self._suspects.values(), start, None)):
            own = _has_namespace(x) and name in places.namespace(x)
            if optional or own or any(name in vars(cls) for cls in _own_classes(x)):
                self.escape(self.attribute(x, name)[0])

    def any_attribute(self, x: Any) -> Unknown:
        """Notes that an attribute is read whose name is unknown."""
        if type(x) is Unknown:
            self.give_up("an unknown attribute of an unknown object")
        elif type(x) not in ATOMS and not _is_fixed(x):
            for name in {"__dict__"}.union(*map(vars, _own_classes(x))):
                self.escape(self.attribute(x, name)[0])
        return self.escape(x)

    def measure(self, x: Any) -> None:
        """Notes that the length or truth of `x` is read."""
        if is_a(x, CONTAINERS):
            self.note(x, places.LENGTH)
        elif is_a(x, np.ndarray) and x.size > 1:
            self.attribute(x, "shape")
        elif is_a(x, (*BUFFERS, *_VIEWS)):
            self.escape(x)

    def look_at(self, *values: Any) -> None:
        """Notes that the members of `values` are read, but not what is inside those."""
        for x in values:
            if type(x) is np.memmap and x.mode == "r":  # A file, which may be larger than memory.
                continue
            if is_a(x, (*CONTAINERS, *BUFFERS)):
                self.note(x, places.CONTENTS)
            elif is_a(x, _VIEWS):
                self.escape(x)
            elif hasattr(type(x), "__next__"):
                self._entry(x).advanced_at = self.line
            if self._part is not None and (hasattr(type(x), "__next__") or is_a(x, _SOURCES)):
                self._part._entry(x).advanced_at = self.line

    def escape(self, *values: Any, by_loop: bool = False) -> Unknown:
        """Notes that `values` go where they cannot be followed. Returns what comes back.

        A loop gives names to their members, so a dataclass among those is still followed.
        """
        todo, seen, names = list(values), dict[int, Any](), list[str]()
        while todo:
            if (cls := type(x := todo.pop())) in ATOMS or id(x) in seen:
                continue
            seen[id(x)] = x
            if cls is Unknown:
                todo += x.parts
            elif issubclass(cls, Tensor):
                self._suspects[id(x)] = x
            elif issubclass(cls, _VIEWS):
                todo += gc.get_referents(x)
            elif cls in weakref.ProxyTypes:
                todo.append(places.behind(x))
            elif cls is functools.partial:
                todo += () if runs_watched(x.func) else (x.func, x.args, x.keywords)
            elif cls in (types.MethodType, types.BuiltinMethodType):
                todo += () if runs_watched(x) else (x.__self__,)
                names += _attributes_read_by(x)
            else:
                self.look_at(x)
                todo += () if by_loop and places.is_record(x) else self._members(x)
                names += _attributes_read_by(x)
                self._suspects[id(x)] = x
        for name in names:
            self.ask_suspects(name)
        return Unknown(parts=values if by_loop else ())

    def _members(self, x: Any) -> Iterator[Any]:
        if is_a(x, (tuple, frozenset)):
            yield from x
        elif is_a(x, CONTAINERS):
            yield from places.contents(x)
        elif is_a(x, collections.UserDict):
            yield self.attribute(x, "data")[0]
        if places.is_record(x):
            yield from (self.attribute(x, name)[0] for name in _fields(x))

    def lend(self, *arguments: Any) -> None:
        """Notes that `arguments` pass through one of fshard's transforms, which reads only tensors.

        An argument with none is handed on as it is. Another is copied, so the rest of a dataclass
        is noted only once it is read of a copy. A counter beside the tensors then changes nothing.
        """
        for x in arguments:
            if not _holds_tensor(x, set()):
                continue
            if not places.is_record(x):
                self.escape(x)
                continue
            self._lent.setdefault(type(x), {}).setdefault(id(x), (x, set()))
            self._suspects[id(x)] = x
            held = [name for name in _fields(x) if _holds_tensor(getattr(x, name, None), set())]
            self.escape(*(self.attribute(x, name)[0] for name in held))

    def close(self, given: Collection[int], ours: Sequence[Any] = ()) -> Observation:
        """Spends this log. The objects whose ids are `given` are watched by other means. That one
        of the containers that are `ours` holds an object does not make it old."""
        self._suspects.clear()
        self._lent.clear()
        self._find_cells()
        everything = [x for x in gc.get_objects(0) if id(x) not in self._older] + list(ours)
        young = {*self._promoted, *map(id, everything), *given}
        unsure = {at for at, entry in self._entries.items() if entry.birth is None}
        holders = collections.Counter(
            filter(unsure.__contains__, map(id, gc.get_referents(*everything)))
        )
        del everything
        self._older.clear()
        # What only new objects hold is new, unless an old one held it when that was read.
        alone = _references(Entry(object(), None)) - 1
        young -= unsure.difference(given)
        young.update(at for at in unsure if _references(self._entries[at]) - holders[at] <= alone)
        todo = [at for at, x in self._entries.items() if (x.birth or at) not in young]
        old, reached = set(todo), dict[int, Any]()
        for entry in map(self._entries.__getitem__, todo):
            for access in (x for x in entry.accesses.values() if not x.is_write):
                for at in map(id, places.leaves(access.before)):
                    reached.setdefault(at, access.name or reached.get(id(entry.owner)))
                    if at in unsure and at not in old and at not in given:
                        old.add(at)
                        todo.append(at)
        entries = {at: x for at, x in self._entries.items() if at in old}
        return Observation(entries, reached, young - old, self._lost_track)

    def _find_cells(self) -> None:
        """A frame shows only the values of its closure. Its function has the cells, and is held by
        the frame once that has ended, or else by a generator."""
        generators = (x for x in gc.get_objects(0) if type(x) is types.GeneratorType)
        suspended = {x.gi_frame: x for x in generators}
        for frame, name, access in self._cells:
            held = gc.get_referents(suspended.get(frame, frame))
            functions = (x for x in held if type(x) is types.FunctionType)
            self.line = access.line
            if (f := next((x for x in functions if x.__code__ is frame.f_code), None)) is None:
                self.give_up(f"`{name}` of an unfinished generator")
                continue
            cell = self.note(f, places.CELL, frame.f_code.co_freevars.index(name))
            self._entry(cell).accesses.setdefault((places.SLOT, _CELL), access)
        self._cells.clear()


def _first_contents(entry: Entry) -> tuple[Any, ...]:
    """What a container held before the writes to single places in it."""
    found = places.contents(entry.owner)
    for kind, key in list(entry.accesses):
        if kind is places.TAIL:  # From now on its contents tell what was appended.
            del entry.accesses[kind, key]
            return found[:key]
    if not is_a(entry.owner, dict):
        return found
    firsts = {key: x.before for (kind, key), x in entry.accesses.items() if kind is places.ITEM}
    return places.contents(
        {k: x for k, x in (places.as_dict(found) | firsts).items() if x is not MISSING}
    )


def _references(entry: Entry) -> int:
    return sys.getrefcount(entry.owner)


def _is_fixed(x: Any) -> bool:
    """Whether the attributes of `x` are taken not to change: a library's, outside torch.nn."""
    if is_a(x, type):
        return is_library(module := str(x.__module__)) and not module.startswith("torch.nn.")
    if is_a(x, types.ModuleType):
        return is_library(module := vars(x).get("__name__", "")) and not module.startswith(
            "torch.nn"
        )
    return places.is_ours(x) and not is_watched(type(x).__module__) and not is_a(x, torch.nn.Module)


def _own_classes(x: Any) -> list[type]:
    return [cls for cls in (x if is_a(x, type) else type(x)).__mro__ if not _is_fixed(cls)]


def _has_namespace(x: Any) -> bool:
    return (type(x).__dictoffset__ != 0 or is_a(x, threading.local)) and not is_a(x, type)


def _is_plain_getter(x: Any, name: str) -> bool:
    """Whether `x.name` is a property in C that only gives a field."""
    if name == "grad":
        return type(x) in (Tensor, torch.nn.Parameter) and x.is_leaf
    if name == "value":  # As of a `multiprocessing.Value`.
        return is_a(x, ctypes._SimpleCData)
    return name in ("shape", "ndim", "size", "dtype") and type(x) in (np.ndarray, np.memmap)


def _fields(record: Any) -> list[str]:
    declared = getattr(type(record), "__dataclass_fields__", {})
    return [*{**declared, **(places.namespace(record) if _has_namespace(record) else {})}]


def _holds_tensor(x: Any, seen: set[int]) -> bool:
    """Whether `x` may be a tree with a tensor in it."""
    if places.is_value(x) or id(x) in seen:
        return False
    seen.add(id(x))
    if places.is_record(x):
        members = tuple(getattr(x, name, None) for name in _fields(x))
    elif is_a(x, (tuple, *CONTAINERS)):
        members = x if is_a(x, tuple) else places.contents(x)
    else:
        return is_a(x, (Tensor, Sharded, Unknown, collections.UserDict))
    return any(_holds_tensor(member, seen) for member in members)


def _attributes_read_by(f: Any) -> list[str]:
    """The attributes that a function in C reads of its arguments, if it is made to do that."""
    if type(f) is operator.attrgetter:
        return ".".join(f.__reduce__()[1]).split(".")
    formats = type(f) is types.BuiltinMethodType and f.__name__ in ("format", "format_map")
    return re.findall(r"\.(\w+)", f.__self__) if formats and type(f.__self__) is str else []
