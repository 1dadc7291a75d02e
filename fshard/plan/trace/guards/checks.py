"""Tells whether the Python state that a recording read is still the same.

A guard is a place, and what it held. Guards start from roots, such as a module's globals, and each
object that one finds is the owner of further places. So a plan finds its closed-over tensors anew
on every call, and keeps none of them alive.

| A place held | The guard holds while it holds |
|---|---|
| A number, a string, a dtype | An equal one |
| A tensor, a container or a dataclass | The same one, or any of that form once it is an *input* |
| Any other object | The same one |

Why not make every tensor an input at once? The function may also reach it in a way that was not
seen, such as through an optimizer's closure, and rebinding a name would not change that. So a
tensor becomes an input only in a second recording, made when nothing else changed. What held the
first tensor unseen then still holds the first, and the two are told apart.
"""

import contextlib
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.plan.trace.guards import places
from fshard.plan.trace.guards.access_log import Observation
from fshard.plan.trace.guards.places import CONTAINERS, MISSING, is_a
from fshard.sharding.donation import Donated, DonatedParameter

_TENSORS = (Tensor, torch.nn.Parameter, Donated, DonatedParameter)
_HOLDERS = (*CONTAINERS, types.CellType)
_UNBOUND = object()


@dataclass(slots=True, eq=False)
class _Object:
    """What is expected of an object, which is bound to `number` when it is first found."""

    number: int
    cls: type
    form: object
    replaceable: bool
    original: Any
    """A reference to it, or its id if it has no weak one, or `None` for an input."""


class _Parts(NamedTuple):
    cls: type
    members: tuple[Any, ...]


class Miss(NamedTuple):
    """Why guards did not hold."""

    cause: str
    inputs: Sequence[Any] = ()
    """If objects were only replaced by their like, what a new recording may take as inputs."""
    outdated: bool = False
    """Whether that recording would take the place of the old one."""


class Guards:
    def __init__(
        self,
        seen: Observation,
        instance: object,
        *,
        inputs: Collection[int],
        fixed: Collection[int],
    ) -> None:
        """`instance` is the `self` of a method. The others are the ids of objects that any of their
        form may replace, and that none may."""
        self._seen, self._inputs, self._fixed = seen, inputs, fixed
        self._guards: list[tuple[int, Callable[[Any, Any], Any], Any, Any, str]] = []
        self._known: dict[int, _Object] = {}
        self._constants: dict[int, Tensor] = {}
        self._weak: list[Callable[[], Any]] = []
        self._objects: list[Any] = [[instance]]
        self._add(0, list.__getitem__, 0, instance, "`self`")
        # What is left after the true roots is in cycles.
        for at in sorted(seen.entries, key=seen.reached.__contains__):
            self.number(seen.entries[at].owner)

    def number(self, x: Any) -> int:
        """Where `x` is in the list that `bind` gives. If no guard finds it, it becomes a root."""
        if id(x) not in self._known:
            reference = (lambda: x) if is_a(x, Tensor) else self._reference(x)
            self._known[id(x)] = root = _Object(
                len(self._objects), _class(x), _form(x), False, reference
            )
            self._objects.append(x)
            if is_a(x, Tensor) and not self._seen.is_old(x):  # Nothing else can change it.
                self._constants[root.number] = x
            else:
                self._guards.append((0, _dereference, reference, root, f"a {type(x).__name__}"))
            self._follow([x])
        return self._known[id(x)].number

    def finish(self) -> list[Any]:
        """The objects as they were recorded. From now on this holds only the roots among them."""
        objects = self._objects
        self._unbound = [self._constants.get(i, _UNBOUND) for i in range(len(objects))]
        self._free = [x.number for x in self._known.values() if x.original is None]
        del self._seen, self._inputs, self._fixed, self._known, self._objects
        return objects

    def _add(self, owner: int, read: Any, key: Any, value: Any, cause: str) -> None:
        start = len(self._objects)
        self._guards.append((owner, read, key, self._expect(value), cause))
        self._follow(self._objects[start:])

    def _follow(self, owners: Iterable[Any]) -> None:
        for owner in (x for x in owners if id(x) in self._seen.entries):
            number, absent = self._known[id(owner)].number, dict[Any, str]()
            for (kind, key), access in self._seen.entries[id(owner)].accesses.items():
                if access.is_write:
                    continue
                cause = f"{self._seen.name(owner, access)}, at {access.line},"
                if access.before is MISSING and kind in (places.ITEM, places.MEMBER):
                    absent[key] = cause
                else:
                    self._add(number, kind.read, key, access.before, cause)
            if absent:  # Each method that is found has passed many places, so these go together.
                read = _absent_members if is_a(owner, type) else _absent_items
                cause = min(absent.values()) if len(absent) == 1 else "an attribute or key"
                self._guards.append((number, read, tuple(absent), True, cause))

    def _expect(self, x: Any) -> Any:
        if places.is_value(x):
            return x
        if (parts := places.parts(x)) is not None:
            return _Parts(type(x), tuple(map(self._expect, parts)))
        if id(x) not in self._known:
            is_data = type(x) in _TENSORS or is_a(x, _HOLDERS) or places.is_record(x)
            original: Any
            if not (replaceable := is_data and id(x) not in self._fixed):
                original = self._reference(x)
            elif id(x) in self._inputs:
                original = None
            else:  # If another container has come to have this id, nothing holds the first.
                original = _weak(x) or id(x)
            self._known[id(x)] = _Object(
                len(self._objects), _class(x), _form(x), replaceable, original
            )
            self._objects.append(x)
        return self._known[id(x)]

    def _reference(self, x: Any) -> Callable[[], Any]:
        if (reference := _weak(x)) is None:
            return lambda: x
        self._weak.append(reference)
        return reference

    def __len__(self) -> int:
        return len(self._guards)

    @property
    def is_dead(self) -> bool:
        """Whether they can never hold again."""
        return any(reference() is None for reference in self._weak)

    def bind(self, instance: object) -> list[Any] | Miss:
        """The objects that the function would find now, if the guards hold."""
        objects: list[Any] = self._unbound.copy()
        objects[0] = [instance]
        replaced: list[tuple[Any, bool]] = []
        first = ""
        for owner, read, key, expected, cause in self._guards:
            if (found := read(objects[owner], key)) is expected:
                continue
            # Most are functions and classes, for which this is quicker than a call.
            if type(expected) is _Object and expected.form is None and not expected.replaceable:
                if expected.original() is not found or type(found) is not expected.cls:
                    return Miss(cause)
                objects[expected.number] = found
                continue
            if not _matches(expected, found, objects, replaced):
                return Miss(cause)
            if replaced and not first:
                first = cause
        if replaced:
            inputs = [*(x for x, _ in replaced), *(objects[i] for i in self._free)]
            return Miss(first, inputs, any(was_original for _, was_original in replaced))
        if self._free and len(set(map(id, objects))) < len(objects):
            return Miss("which tensors are the same one", [objects[i] for i in self._free])
        return objects


def _matches(expected: Any, x: Any, objects: list[Any], replaced: list[tuple[Any, bool]]) -> bool:
    if type(expected) is not _Object:
        if type(expected) is not _Parts:
            return places.same(expected, x)
        parts = places.parts(x) or ()
        if type(x) is not expected.cls or len(parts) != len(expected.members):
            return False
        for member, part in zip(expected.members, parts, strict=False):
            if member is not part and not _matches(member, part, objects, replaced):
                return False
        return True
    if (bound := objects[expected.number]) is x:
        return True
    if expected.form is None:
        if type(x) is not expected.cls:
            return False
    elif _class(x) is not expected.cls or _form(x) != expected.form:
        return False
    original = expected.original
    is_original = original() is x if callable(original) else original == id(x)
    if bound is _UNBOUND:
        objects[expected.number] = x
        if is_original or original is None:
            return True
    if not is_original:
        replaced.append((x, original is not None))
    return expected.replaceable


def _absent_items(x: dict[Any, Any], keys: tuple[Any, ...]) -> bool:
    return dict.keys(x).isdisjoint(keys)


def _absent_members(cls: type, names: tuple[str, ...]) -> bool:
    return cls.__dict__.keys().isdisjoint(names)


def _dereference(_: object, reference: Callable[[], Any]) -> Any:
    return reference()


def _weak(x: Any) -> Callable[[], Any] | None:
    with contextlib.suppress(TypeError):
        return weakref.ref(x)
    return None


def _class(x: Any) -> type:
    return Tensor if type(x) in _TENSORS else type(x)


def _form(x: Any) -> object:
    """All that a recording may depend on of a tensor."""
    if type(x) not in _TENSORS:
        return None
    if x.layout is not torch.strided or x.is_nested:
        return x.layout
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad
