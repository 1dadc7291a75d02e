"""Finds the range of keys that each query sees.

`prove` needs only the formula's vectors. It views the mask as a function of a few conditions, such
as "same document" and "key is no later than query", and tabulates that function with the formula's
own operators. So `&`, `*`, `where` and `masked_fill` need no rules. Each condition then splits a
query's keys into parts where it holds and where it does not, until the table decides each part.

`scan` settles what that leaves open, by computing the mask a block at a time.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fshard.plan.attention.formula import (
    Apply,
    Formula,
    Leaf,
    evaluate,
    is_matrix,
    leaves_of,
    rectangle,
)

aten = torch.ops.aten

_HIDING = -60_000
"""An additive mask hides a key that it puts this far below another. float16's least value does."""
_MOST_CONDITIONS = 8
_LARGEST_TERM = 2**24
"""Sums of integers up to this size do not overflow."""
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SIGNS = {"add": (1, 1), "sub": (1, -1), "rsub": (-1, 1), "neg": (-1,)}


class Ranges(NamedTuple):
    """A query sees no key outside [low, high). If `exact`, it sees all within, and with no bias.

    Each has the dims (batch, queries), or within this module (batch, heads, queries).
    """

    low: Tensor
    high: Tensor
    exact: Tensor


def prove(formula: Formula, leaves: Sequence[Tensor], queries: int, keys: int) -> Ranges:
    """The vectors among `leaves` are on the host. Matrices are not read."""
    rows = torch.broadcast_shapes(*(x.shape[:2] for x in leaves))
    low = torch.zeros(*rows, queries, dtype=torch.long, device="cpu")
    unknown = Ranges(low, low + keys, torch.zeros_like(low, dtype=torch.bool))
    formula = _without_abs(formula)
    found = _conditions(formula, {Leaf(i): x for i, x in enumerate(leaves)})
    if found is None or sum(x.split is not None for x in found.values()) > _MOST_CONDITIONS:
        return _across_heads(unknown)

    table, splits = _tabulated(formula, found)
    seen = table if table.dtype == torch.bool else table == 0
    if table.is_floating_point() and not (seen | (table <= _HIDING)).all():
        return _across_heads(unknown)
    ranges = _narrowed(seen, splits, unknown.low, unknown.high)
    if table.is_floating_point() and table[~seen].isfinite().any():
        # A finite penalty hides nothing from a query that has it on every key.
        sees_some = ranges.exact & (ranges.low < ranges.high)
        ranges = Ranges(*(x.where(sees_some, y) for x, y in zip(ranges, unknown, strict=True)))
    return _across_heads(ranges)


def scan(formula: Formula, leaves: Sequence[Tensor], bounds: Ranges, size: int) -> Ranges:
    """Tightens each block of `size` queries that is not exact. This waits for the device once."""
    if bounds.exact.all():
        return bounds
    unsure = [(q, k) for q, k in blocks(bounds, size) if not bounds.exact[:, q].all()]
    found = [_scanned(rectangle(formula, leaves, q, k), k.start) for q, k in unsure]
    places = torch.cat([torch.arange(q.start, q.stop, device="cpu") for q, _ in unsure])
    merged = torch.stack(bounds)
    merged[..., places] = torch.cat(found, -1).cpu()
    return Ranges(merged[0], merged[1], merged[2].bool())


def blocks(ranges: Ranges, size: int) -> Iterator[tuple[slice, slice]]:
    """Each `size` queries that see anything, and the keys that they see in any row of the batch."""
    low, high, _ = _hull(ranges, 0)
    count = len(low)
    low, high = (F.pad(x, (0, -count % size)).view(-1, size) for x in (low, high))
    firsts, ends = (x.tolist() for x in _hull(_exactly(low, high), 1)[:2])
    for start, first, end in zip(range(0, count, size), firsts, ends, strict=True):
        if first < end:
            yield slice(start, min(start + size, count)), slice(first, end)


def _scanned(mask: Tensor, offset: int) -> Tensor:
    """The `Ranges` of a block whose first key is at `offset`, stacked."""
    seen = plain = mask
    if mask.is_floating_point():
        seen = ~(mask.isneginf() | (mask - mask.amax(-1, keepdim=True) <= _HIDING))
        plain = seen & (mask == 0)
    any_seen, low = seen.max(-1)
    high = (mask.shape[-1] - seen.flip(-1).max(-1).indices).where(any_seen, low)
    exact = plain.sum(-1, dtype=torch.int32) == high - low
    return torch.stack(_across_heads(Ranges(low + offset, high + offset, exact)))


def _hull(ranges: Ranges, dim: int) -> Ranges:
    """The least range that holds all those along `dim`. An empty one is [0, 0)."""
    empty = ranges.low >= ranges.high
    high = ranges.high.masked_fill(empty, 0).amax(dim)
    low = _least(ranges.low.masked_fill(empty, torch.iinfo(torch.long).max), dim).minimum(high)
    return Ranges(low, high, (ranges.exact | empty).all(dim))


def _least(x: Tensor, dim: int) -> Tensor:
    """The CPU's `amin` of integers is many times slower than its `amax`."""
    return -(-x).amax(dim)


def _across_heads(ranges: Ranges) -> Ranges:
    low, high, exact = _hull(ranges, 1)
    alike = _least(ranges.high - ranges.low, 1) == high - low
    return Ranges(low, high, exact & alike)


# The table, and the search through it.


_Split = Callable[[bool, Tensor, Tensor], list[Ranges]]
"""Gives the parts of [low, high) in which a condition may have a truth value. Exact ones have it
throughout."""


class _Condition(NamedTuple):
    """A part of a formula that takes at most two values."""

    values: Tensor
    """Its values where the condition fails and where it holds; or its only one."""
    split: _Split | None = None
    turn: int = 0
    """Positions are in order only within a document, so equalities must split before orders."""


def _tabulated(
    formula: Formula, found: Mapping[Formula, _Condition]
) -> tuple[Tensor, list[_Split]]:
    """The formula's values, with one dim for each condition that varies; and their splits."""
    given = {part: x.values for part, x in found.items()}
    splits: list[_Split] = []
    for part, (values, split, _) in sorted(found.items(), key=lambda item: -item[1].turn):
        if split is not None:
            given[part] = values.view(2, *[1] * len(splits))
            splits.insert(0, split)
    return evaluate(formula, given), splits


def _narrowed(seen: Tensor, splits: Sequence[_Split], low: Tensor, high: Tensor) -> Ranges:
    """The keys in [low, high) at which the conditions have values that the table `seen` accepts."""
    if seen.all():
        return _exactly(low, high)
    if not seen.any() or not (low < high).any():
        return _exactly(low, low)
    if torch.equal(seen[0], seen[1]):
        return _narrowed(seen[0], splits[1:], low, high)
    parts = []
    for truth, rest in zip((False, True), seen, strict=True):
        for part in splits[0](truth, low, high) if rest.any() else ():
            inner = _narrowed(rest, splits[1:], part.low, part.high)
            parts.append(inner._replace(exact=inner.exact & part.exact))
    stacked = Ranges(*map(torch.stack, zip(*parts, strict=True)))
    low, high, exact = _hull(stacked, 0)
    no_gaps = (stacked.high - stacked.low).sum(0) == high - low
    return Ranges(low, high, exact & no_gaps)


def _exactly(low: Tensor, high: Tensor) -> Ranges:
    return Ranges(low, high, torch.ones_like(low, dtype=torch.bool))


# Finding the conditions in a formula.


def _conditions(
    formula: Formula, leaves: Mapping[Formula, Tensor]
) -> dict[Formula, _Condition] | None:
    """Parts of `formula` that together decide it. `None` if it takes too many values."""
    vector = _vector(formula, leaves)
    if vector is not None:
        flag = _flag(vector)
        return None if flag is None else {formula: flag}
    if isinstance(formula, Apply):
        if comparison := _comparison(formula, leaves):
            return {formula: comparison}
        parts = [_conditions(x, leaves) for x in formula.operands]
        if None not in parts:
            return {part: x for some in filter(None, parts) for part, x in some.items()}
        if formula.dtype != torch.bool:
            return None
    return {formula: _Condition(_truths(), _split_unknown, turn=3)}


def _vector(formula: Formula, leaves: Mapping[Formula, Tensor]) -> Tensor | None:
    shapes = [leaves[x].shape for x in leaves_of(formula) if leaves[x].ndim]
    broadcast = [max(sizes) for sizes in zip(*shapes, strict=True)]
    return None if is_matrix(broadcast) else evaluate(formula, leaves)


def _truths(*, negated: bool = False) -> Tensor:
    return torch.tensor([negated, not negated], device="cpu")


def _flag(vector: Tensor) -> _Condition | None:
    """A vector of two values, such as one of padding."""
    if not vector.ndim:
        return _Condition(vector)
    values = torch.stack([vector.min(), vector.max()])
    holds = vector == values[1]
    if holds.all():
        return _Condition(values[:1])
    if not (holds | (vector == values[0])).all():
        return None
    if vector.shape[3] == 1:
        return _Condition(values, functools.partial(_split_by_query, holds[..., 0]), turn=1)
    return _Condition(values, functools.partial(_split_by_key, holds[:, :, 0]), turn=1)


def _comparison(formula: Apply, leaves: Mapping[Formula, Tensor]) -> _Condition | None:
    """A comparison of sums of integers, rearranged to have the key's terms on the left."""
    if formula.name not in _COMPARISONS:
        return None
    terms = _terms(formula.args, (1, -1), leaves)
    if terms is None:
        return None
    is_equality = formula.name in ("eq", "ne")
    may_overflow = len(terms) > 2 or not is_equality
    if may_overflow and any(x.double().abs().max() > _LARGEST_TERM for x in terms):
        return None
    zero = torch.zeros(1, 1, 1, 1, dtype=torch.long, device="cpu")
    key = sum((x for x in terms if x.ndim and x.shape[3] > 1), zero)[:, :, 0]
    bound = -sum((x for x in terms if not x.ndim or x.shape[3] == 1), zero)[..., 0]
    if is_equality:
        split = functools.partial(_split_equal, key, bound)
        return _Condition(_truths(negated=formula.name == "ne"), split, turn=0)
    # Each order is `key < bound` or its negation, and keys should mostly rise.
    negated = formula.name in ("gt", "ge")
    bound = bound + 1 if formula.name in ("le", "gt") else bound
    if key.diff().sign().sum() < 0:
        key, bound, negated = -key, 1 - bound, not negated
    return _Condition(_truths(negated=negated), functools.partial(_split_below, key, bound), turn=2)


def _terms(
    parts: Sequence[Any], signs: Sequence[int], leaves: Mapping[Formula, Tensor]
) -> list[Tensor] | None:
    """Integer vectors that add up to the sum of `parts` with `signs`, if there are such."""
    terms = []
    for part, sign in zip(parts, signs, strict=True):
        is_formula = isinstance(part, Leaf | Apply)
        vector = _vector(part, leaves) if is_formula else torch.tensor(part, device="cpu")
        if vector is not None:
            inner = None if vector.is_floating_point() else [vector.long()]
        elif _is_integer(part, *_SIGNS) and len(part.args) == len(_SIGNS[part.name]):
            inner = _terms(part.args, _SIGNS[part.name], leaves)
        else:
            inner = None
        if inner is None:
            return None
        terms += [sign * x for x in inner]
    return terms


def _is_integer(part: Any, *names: str) -> bool:
    """Whether `part` is one of these operators, plainly, on integers too wide to wrap around."""
    named = isinstance(part, Apply) and part.name in names
    return named and not part.kwargs and part.dtype in (torch.int32, torch.int64)


def _without_abs(formula: Any) -> Any:
    """Writes `abs(x) < y` as `(x < y) & (-x < y)`, and the other orders alike."""
    if not isinstance(formula, Apply):
        return formula
    formula = dataclasses.replace(formula, args=tuple(map(_without_abs, formula.args)))
    if formula.name not in ("lt", "le", "gt", "ge") or not _is_integer(formula.args[0], "abs"):
        return formula
    absolute, bound = formula.args
    sides = absolute.args[0], dataclasses.replace(absolute, operator=aten.neg)
    join = aten.logical_and if formula.name in ("lt", "le") else aten.logical_or
    both = tuple(dataclasses.replace(formula, args=(x, bound)) for x in sides)
    return Apply(join, both, torch.bool)


# How each kind of condition splits a range. `key` runs over the keys, and `bound` over the queries.


def _split_unknown(truth: bool, low: Tensor, high: Tensor) -> list[Ranges]:
    return [Ranges(low, high, low >= high)]


def _split_by_query(holds: Tensor, truth: bool, low: Tensor, high: Tensor) -> list[Ranges]:
    return [_exactly(low, high.where(holds == truth, low))]


def _split_by_key(holds: Tensor, truth: bool, low: Tensor, high: Tensor) -> list[Ranges]:
    counts = _for_rows(F.pad((holds == truth).cumsum(-1), (1, 0)), low)
    before, through = counts.gather(-1, low), counts.gather(-1, high)
    end = torch.searchsorted(counts, through)
    first = (torch.searchsorted(counts, before, right=True) - 1).minimum(end)
    return [Ranges(first, end, end - first == through - before)]


def _split_equal(
    key: Tensor, bound: Tensor, truth: bool, low: Tensor, high: Tensor
) -> list[Ranges]:
    values, places = (_for_rows(x, low) for x in key.sort(stable=True))
    bound = bound.expand_as(low).contiguous()
    left, right = (torch.searchsorted(values, bound, right=side) for side in (False, True))
    first = places.gather(-1, left.clamp(max=key.shape[-1] - 1))
    end = (places.gather(-1, (right - 1).clamp(min=0)) + 1).where(left < right, first)
    adjacent = end - first == right - left
    first, end = first.clamp(low, high), end.clamp(low, high)
    if truth:
        return [Ranges(first, end, adjacent)]
    return [Ranges(low, first.where(adjacent, high), adjacent), Ranges(end, high, adjacent)]


def _split_below(
    key: Tensor, bound: Tensor, truth: bool, low: Tensor, high: Tensor
) -> list[Ranges]:
    steps = F.pad(key.diff(), (1, 0))
    # `rises` is sorted, and differs from `key` by a constant wherever that does not fall.
    rises, falls = (_for_rows(x.cumsum(-1), low) for x in (steps.clamp(min=0), steps < 0))
    first, last = low.clamp(max=key.shape[-1] - 1), (high - 1).clamp(min=0)
    ordered = falls.gather(-1, first) == falls.gather(-1, last)
    shift = rises.gather(-1, first) - _for_rows(key, low).gather(-1, first)
    cut = torch.searchsorted(rises, (bound + shift).contiguous()).clamp(low, high)
    if truth:
        return [Ranges(low, cut.where(ordered, high), ordered)]
    return [Ranges(cut.where(ordered, low), high, ordered)]


def _for_rows(x: Tensor, like: Tensor) -> Tensor:
    return x.expand(*like.shape[:-1], -1).contiguous()
