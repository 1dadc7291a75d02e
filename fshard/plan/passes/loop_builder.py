"""Builds a `RowLoop`, operand by operand."""

import dataclasses
from collections.abc import Sequence

import torch

from fshard.plan.ir.aten_ops import viewing
from fshard.plan.ir.graph import RETURN, Op, Program, Value
from fshard.plan.ir.row_loop import ROWS, Part, RowLoop
from fshard.plan.passes.insert_frees import insert_frees


class LoopBuilder:
    """A loop over the rows of `rows`. Its body is appended to `ops`."""

    def __init__(self, rows: Value) -> None:
        self.ops: list[Op] = []
        self._rows = rows
        self._operands: dict[tuple[Value, Part], Value] = {}
        self._results: list[tuple[Value, Part, Value]] = []
        self.operand(rows, Part.CHUNK)

    def operand(self, value: Value, part: Part = Part.WHOLE) -> Value:
        """What the body reads for that part of `value`."""
        inner = value.twin() if part is Part.WHOLE else self.chunk(value, value.shape[1:])
        return self._operands.setdefault((value, part), inner)

    def result(self, value: Value, part: Part, inner: Value) -> Value:
        """Makes `value` a result, of which the body gives that part in `inner`."""
        self._results.append((value, part, inner))
        return inner

    def chunk(self, like: Value, tail: Sequence[int], dtype: torch.dtype | None = None) -> Value:
        """A new value of the body with a row for each of the chunk's."""
        dtype = dtype or like.dtype
        assert dtype is not None
        dense = Value.dense((ROWS, *tail), dtype, like.device)
        return dataclasses.replace(dense, symbolic=self._rows.symbolic)

    def transposed(self, like: Op, x: Value) -> Value:
        out = dataclasses.replace(x, shape=x.shape[::-1], stride=x.stride[::-1])
        self.ops.append(viewing(like, torch.ops.aten.t.default, [x], out))
        return out

    def finished(self, like: Op, most_rows: int) -> Op:
        sums = [inner for _, part, inner in self._results if part is Part.WHOLE]
        parts = [inner for _, part, inner in self._results if part is not Part.WHOLE]
        end = self.ops[-1].sibling(RETURN, parts)._replace(impure=True)
        template = insert_frees(Program((*self._operands.values(), *sums), (*self.ops, end)))
        reads, operands = zip(*self._operands, strict=True)
        outs, results, _ = zip(*self._results, strict=True)
        loop = RowLoop(template, operands, results, self._rows.shape[0], most_rows)
        return like.sibling(loop.in_chunks_of(most_rows), reads, outs)
