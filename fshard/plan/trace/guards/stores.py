"""What a recorded function wrote to Python state, and how a plan writes it on every call.

After `self.params = new`, a recording has left fake tensors in `self`. So the write is taken back,
the tensors become outputs of the plan, and each call makes the write with the real ones. The same
serves for a write that depends on nothing at its place, such as `log.append(len(x))`.

Any other change, such as `self.step += 1`, stays as Python made it. The next call would find other
state, so that recording serves only the call that made it.
"""

import copy
import gc
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.plan.trace.guards import places
from fshard.plan.trace.guards.access_log import Access, Entry, Observation
from fshard.plan.trace.guards.places import CONTAINERS, MISSING, Kind, is_a
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import CannotRecordError


class Change(NamedTuple):
    owner: Any
    kind: Kind
    key: Any
    before: Any
    after: Any
    access: Access

    def undo(self) -> None:
        if self.kind.write is not None:
            self.kind.write(self.owner, self.key, self.before)


def changes_in(seen: Observation) -> list[Change]:
    """Each place that was written before it was read, or that holds something else now."""
    found: dict[tuple[int, Kind, Any], Change] = {}
    for entry in seen.entries.values():
        for change in _changes_of(entry):
            found.setdefault((id(entry.owner), change.kind, change.key), change)
    return list(found.values())


def _changes_of(entry: Entry) -> Iterator[Change]:
    owner = entry.owner
    for (kind, key), access in entry.accesses.items():
        after = kind.read(owner, key)
        if kind is places.CONTENTS:
            yield from differences(owner, access)
        elif access.is_write or not (
            kind in places.REFLECTIONS or places.same(access.before, after)
        ):
            yield Change(owner, kind, key, access.before, after, access)


def differences(owner: Any, access: Access) -> Iterator[Change]:
    """The least that has changed in a container since `access` took its contents."""
    before, after = access.before, places.contents(owner)
    if places.same(before, after):
        return
    if is_a(owner, dict):
        old, new = places.as_dict(before), places.as_dict(after)
        if [key for key in old | new if key in new] == list(new):
            for key in old | new:
                if not places.same(then := old.get(key, MISSING), now := new.get(key, MISSING)):
                    yield Change(owner, places.ITEM, key, then, now, access._replace(name=key))
            return
    if is_a(owner, list) and places.same(before, after[: len(before)]):
        yield Change(owner, places.TAIL, len(before), (), after[len(before) :], access)
    else:
        yield Change(owner, places.CONTENTS, None, before, after, access)


@dataclass
class Holdings:
    """What some values hold, by id, as far down as the first objects that are old."""

    old: dict[int, Any] = field(default_factory=dict)
    new: dict[int, Any] = field(default_factory=dict)
    arrays: dict[int, Any] = field(default_factory=dict)
    """Tensors and symbolic sizes that the recording made, and every `Sharded`."""


def holdings(values: Iterable[Any], seen: Observation, given: Iterable[Any] = ()) -> Holdings:
    """The objects that are `given` count as old."""
    found, todo, also = Holdings(), list(values), set(map(id, given))
    while todo:
        if places.is_value(x := todo.pop()) or is_a(x, (type, types.ModuleType, types.CodeType)):
            continue
        if type(x) in (Sharded, torch.Size):
            found.arrays[id(x)] = x
        elif (parts := places.parts(x)) is not None:
            todo += parts
        elif seen.is_old(x) or id(x) in also:
            found.old[id(x)] = x
        elif is_a(x, (Tensor, *SYMBOLIC)):
            found.arrays[id(x)] = x
        elif id(x) not in found.new:
            found.new[id(x)] = x
            todo += gc.get_referents(x)
    return found


class Writes(NamedTuple):
    """A recording's changes, sorted by what becomes of them."""

    early: list[Change]
    """To be made on every call before the plan runs, so that callbacks of `debug` see them."""
    late: list[Change]
    """To be made after it, since they hold its results."""
    left: list[Change]
    """Those that stay as Python made them."""
    once: Change | None
    """One that cannot be made again."""


def sort_out(
    changes: Sequence[Change], seen: Observation, kept: Holdings, to_arguments: Sequence[Change]
) -> Writes:
    """`kept` is what the plan itself holds. A copy of any of that would be parted from it."""
    early, late, left, once = list[Change](), list[Change](), list[Change](), None
    for i, change in enumerate([*to_arguments, *changes]):
        held = holdings([change.after], seen)
        if any(is_a(x, SYMBOLIC) and x.node.hint is None for x in held.arrays.values()):
            name = seen.name(change.owner, change.access)
            raise CannotRecordError(
                f"{change.access.line}: this stores a symbol in {name}, and not a number, since "
                "jit records without values. Store the tensor, return the number, or pass it to "
                "fshard.debug."
            )
        copyable = all(map(_is_plain, held.new.values())) and held.new.keys().isdisjoint(kept.new)
        if held.arrays:
            late.append(change)
        elif i < len(to_arguments) or (change.access.is_write and copyable):
            early.append(change)
        else:
            left.append(change)
            copyable = False
        once = once or (None if copyable else change)
    return Writes(early, late, left, once)


def _is_plain(x: Any) -> bool:
    return is_a(x, CONTAINERS) or places.is_record(x)


class _Blank:
    """Stands in a template for an object that each call supplies."""


class Stores:
    """Changes as a template, which holds none of the step's tensors or older objects."""

    def __init__(
        self,
        changes: Sequence[Change],
        held: Holdings,
        results: Sequence[Any],
        number: Callable[[Any], int],
    ) -> None:
        """`number` gives an old object's place in the list that `make` will get. `results` are
        those of `held.arrays` that the plan computes. The others stay fake."""
        self._places = [(number(x.owner), x.kind, x.key) for x in changes]
        self._objects = [(_Blank(), number(x)) for x in held.old.values()]
        self._results = [_Blank() for _ in results]
        self._fakes = {at: x for at, x in held.arrays.items() if all(x is not y for y in results)}
        blanks = {at: blank for at, (blank, _) in zip(held.old, self._objects, strict=True)}
        blanks.update(zip(map(id, results), self._results, strict=True))
        try:
            self._template = copy.deepcopy([x.after for x in changes], blanks | self._fakes)
        except (TypeError, copy.Error) as error:
            raise CannotRecordError(
                f"{changes[0].access.line}: the function stores its tensors in an object that jit "
                f"cannot copy ({error}). Return them, or keep them in a list, dict or dataclass."
            ) from error

    def make(self, objects: Sequence[Any], results: Sequence[Any] = ()) -> None:
        if not self._places:
            return
        filled = {id(blank): objects[i] for blank, i in self._objects}
        filled.update(zip(map(id, self._results), results, strict=True))
        values = copy.deepcopy(self._template, filled | self._fakes)
        for (i, kind, key), value in zip(self._places, values, strict=True):
            assert kind.write is not None
            kind.write(objects[i], len(objects[i]) if kind is places.TAIL else key, value)
