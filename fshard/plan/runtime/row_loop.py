"""Runs a `RowLoop`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.distributed.cpu_tuning import with_huge_pages
from fshard.plan.ir.graph import Value
from fshard.plan.ir.row_loop import Part, RowLoop


def run(
    loop: RowLoop, body: Callable[..., list[Tensor]], outs: Sequence[Value], *operands: Any
) -> list[Tensor]:
    parts = list(zip(loop.operands, operands, strict=True))
    heights: dict[Part, int] = {part: len(x) for part, x in parts if part is not Part.WHOLE}
    results = [_blank(out, part, heights) for out, part in zip(outs, loop.results, strict=True)]
    named = list(zip(loop.results, results, strict=True))
    sums = [x for part, x in named if part is Part.WHOLE]
    others = [(part, x) for part, x in named if part is not Part.WHOLE]
    for start in range(0, heights[Part.CHUNK], loop.rows):
        rows: dict[Part, Any] = {Part.CHUNK: slice(start, start + loop.rows)}
        if Part.INDEXED in heights:
            rows[Part.INDEXED] = operands[1][rows[Part.CHUNK]]
        made = body(*(x if part is Part.WHOLE else x[rows[part]] for part, x in parts), *sums)
        for part, result in others:
            result[rows[part]] = made.pop(0)
    return results


def _blank(like: Value, part: Part, heights: dict[Part, int]) -> Tensor:
    shape = like.shape if part is Part.WHOLE else (heights[part], *like.shape[1:])
    blank = with_huge_pages(torch.empty(shape, dtype=like.dtype, device=like.device))
    return blank if part is Part.CHUNK else blank.zero_()
