"""Runs a `RowLoop`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.distributed.cpu_tuning import with_huge_pages
from fshard.plan.analysis.peaks import own_peak
from fshard.plan.ir.aten_ops import dim_order, named_arguments
from fshard.plan.ir.graph import Value
from fshard.plan.passes.tiling import rules
from fshard.plan.passes.tiling.body import stored
from fshard.plan.passes.tiling.loop import RowLoop
from fshard.plan.passes.tiling.rules import Pick, Role, Rows
from fshard.plan.passes.tiling.tiles import Sizes, Slot, Step
from fshard.utils import dispatch

_REMEMBERED = 512
"""How many shapes of a dynamic batch, and how many bodies, a loop keeps what it needs for."""


class LoopRunner:
    """`executable(body, compiled=..., spare=...)` makes a function of `context` and the body's
    inputs. A budget leaves the loop `spare` bytes beyond what the plan counts for it."""

    def __init__(
        self,
        loop: RowLoop,
        executable: Callable[..., Callable[..., Any]],
        *,
        compiled: bool,
        spare: float,
    ) -> None:
        def body(heights: tuple[int, ...]) -> Callable[..., Any]:
            counted = loop.body(heights)
            # The last tile of a dynamic batch has another height in each call.
            if compiled and (not loop.is_dynamic or max(heights) == loop.rows):
                fusible = loop.body(heights, compiled=True)
                if (left := spare + own_peak(counted) - own_peak(fusible)) >= 0:
                    return executable(fusible, compiled=True, spare=left)
            return executable(counted, compiled=False)

        if loop.is_head and loop.results[0].value.device != torch.device("cpu"):
            spare = math.inf  # Fused, a loss holds fewer tiles than the plan counts.
        self._loop, self._body = loop, functools.lru_cache(_REMEMBERED)(body)
        self._sizes = functools.lru_cache(_REMEMBERED)(functools.partial(_sizes, loop))

    def __call__(self, context: object, *operands: Any) -> list[Tensor]:
        loop = self._loop
        sizes: Sizes | None = Sizes()
        if loop.is_dynamic:
            sizes = self._sizes(tuple(x.shape if isinstance(x, Tensor) else x for x in operands))
        if sizes is None:
            return _untiled(loop, operands)
        results = [_blank(slot, sizes.shape(slot.value)) for slot in loop.results]
        for slot, result in zip(loop.results, results, strict=True):
            if not isinstance(slot.role, Rows) or len(slot.role.space) < len(loop.base):
                result.zero_()
        for tile in loop.tiles(sizes):
            self._body(loop.heights(tile))(context, tile, *operands, *results)
        return results


def _blank(slot: Slot, shape: Sequence[int]) -> Tensor:
    like = stored(slot)
    order = dim_order(like.stride)
    empty = torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)
    return with_huge_pages(empty)


# Dynamic sizes. A plan knows only those that it was recorded with, and two of them may have been
# equal by chance. So each new shape goes through the steps as meta tensors, and through the rules.


def _sizes(loop: RowLoop, shapes: Sequence[Any]) -> Sizes | None:
    """What a call has for the recorded sizes, if the rules give the same roles for it."""
    metas = [
        torch.empty(shape, dtype=slot.value.dtype, device="meta") if slot.value.dtype else shape
        for slot, shape in zip(loop.operands, shapes, strict=True)
    ]
    values = {
        v: dataclasses.replace(v, shape=tuple(x.shape), stride=x.stride()) if v.dtype else v
        for v, x in _evaluated(loop, metas, device="meta").items()
    }
    picks: dict[Pick, Pick] = {}

    def now(role: Role) -> Role:
        if not isinstance(role, Rows):
            return role
        return role._replace(space=tuple(picks.get(pick, pick) for pick in role.space))

    for step in sorted(loop.steps, key=lambda step: min(map(len, step.spaces))):
        op = step.op.reading(values)._replace(outs=tuple(values[v] for v in step.op.outs))
        own = {i: x for i, x in enumerate(step.roles) if isinstance(x, Rows) and not x.broadcast}
        place = min(own, key=lambda i: len(own[i].space))
        found = rules.roles(op, place, own[place]._replace(space=_space(now(own[place]))))
        if found is None:
            return None
        for old, new in zip(step.slots, Step(op, tuple(found)).slots, strict=True):
            if len(_space(old.role)) == len(_space(new.role)) > len(own[place].space):
                picks.setdefault(_space(old.role)[-1], _space(new.role)[-1])
            if now(old.role) != new.role or old.shape(1) != new.shape(1):
                return None
    known = all(pick in picks for space in loop.spaces for pick in space)
    return Sizes(values, picks) if known else None


def _space(role: Role) -> tuple[Pick, ...]:
    return role.space if isinstance(role, Rows) else ()


def _untiled(loop: RowLoop, operands: Sequence[Any]) -> list[Tensor]:
    values = _evaluated(loop, operands)
    return [_blank(x, values[x.value].shape).copy_(values[x.value]) for x in loop.results]


def _evaluated(loop: RowLoop, operands: Sequence[Any], **options: str) -> dict[Value, Any]:
    """Every value of the steps, run on whole tensors, with `options` where they take those."""
    values = {slot.value: x for slot, x in zip(loop.operands, operands, strict=True)}

    def actual(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(actual, x))
        return values[x] if isinstance(x, Value) else x

    for op in (step.op for step in loop.steps):
        args: dict[str, Any] = {
            name: options.get(name, actual(x)) for name, x in named_arguments(op).items()
        }
        if rules.kind(op) in ("view", "_unsafe_view"):  # These strides may not be as recorded.
            result = args["self"].reshape(args["size"])
        else:
            assert op.aten is not None
            result = op.aten(**args)
        values.update(zip(op.outs, dispatch.tensors_in(result), strict=True))
    return values
