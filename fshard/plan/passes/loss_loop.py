"""Writes the operations of a `Head` as a loop over chunks of its rows."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.analysis.logits import RESHAPES, SLICES, Head, Stage, picks_rows
from fshard.plan.ir.aten_ops import arguments, calling, viewing, writing
from fshard.plan.ir.graph import Op, Value
from fshard.plan.ir.row_loop import Part
from fshard.plan.passes import loss_kernels
from fshard.plan.passes.loop_builder import LoopBuilder
from fshard.utils.tensors import summable

aten = torch.ops.aten

_NONE, _MEAN = 0, 1
"""torch's numbers for a loss's reductions."""
_NO_OPS = (
    *RESHAPES,
    *SLICES,
    aten.t.default,
    aten.alias.default,
    aten.nll_loss_backward.default,
    aten._log_softmax.default,
)
"""A chunk is a matrix of the loss's own rows, and one kernel does all of the cross-entropy."""


class LossLoop(NamedTuple):
    ops: list[Op]
    """The loop, with what prepares its operands and finishes its results."""
    later: dict[int, list[Op]]
    """What finishes the gradients of an early loop, by position."""
    reads: list[tuple[Value, int]]
    """What it needs, each with the position at which the head read it."""


class _UnsuitedError(Exception):
    pass


def loss_loop(ops: Sequence[Op], flow: Flow, head: Head, rows: int, early: bool) -> LossLoop | None:
    """An `early` loop runs before the loss's cotangent exists, and is scaled by it afterwards."""
    try:
        return _Writer(ops, flow, head, early).written(rows)
    except _UnsuitedError:
        return None


class _Writer:
    def __init__(self, ops: Sequence[Op], flow: Flow, head: Head, early: bool) -> None:
        self._ops, self._flow, self._head, self._early = ops, flow, head, early
        self._scores, self._labels, *_ = ops[head.loss].reads
        self._hidden = Part.INDEXED if head.wide[self._scores].slices else Part.CHUNK
        self._loop, self._done = LoopBuilder(self._labels), LossLoop([], {}, [])
        self._before: list[Op] = []
        self._chunks: dict[Value, Value] = {}
        """What stands in the body for each of the head's wide values."""
        self._at = head.places[0]
        self._late_factor: Value | None = None

    def written(self, rows: int) -> LossLoop:
        if self._hidden is Part.INDEXED:
            self._loop.operand(self._index(), Part.CHUNK)
        self._project(self._ops[self._at])
        for at in self._head.places[1:]:
            self._at = at
            self._write(self._ops[at])
        loop = self._loop.finished(self._ops[self._head.loss], rows)
        return self._done._replace(ops=[*self._before, loop, *self._done.ops])

    def _write(self, op: Op) -> None:
        chunks = [self._chunks[v] for v in op.reads if v in self._chunks]
        is_copy = op.target is aten.clone.default
        if op.target in _NO_OPS or (
            is_copy and not any(map(self._flow.is_written, op.reads + op.outs))
        ):
            self._chunks[op.outs[0]] = chunks[0]
        elif op.target is aten.nll_loss_forward.default:
            self._cross_entropy(op)
        elif op.target is aten._log_softmax_backward_data.default:
            self._chunks[op.outs[0]] = self._cast(op, chunks[0], op.outs[0].dtype)
        elif op.target is aten.mm.default:
            self._gradient(op)
        elif op.target is aten.sum.dim_IntList:
            total = self._sum(op)
            part = dataclasses.replace(total, shape=total.shape[-1:], stride=(1,))
            self._loop.ops.append(calling(op, op.target, [*chunks, [0]], part, dtype=total.dtype))
            self._loop.ops.append(writing(op, aten.add_.Tensor, [total, part]))
        else:
            reads = tuple(self._chunks.get(v) or self._operand(v) for v in op.reads)
            outs = tuple(self._loop.chunk(v, v.shape[-1:]) for v in op.outs)
            self._chunks.update(zip(op.outs, outs, strict=True))
            self._loop.ops.append(op._replace(reads=reads, outs=outs))

    def _project(self, op: Op) -> None:
        (*bias, x, weight), (logits,) = op.reads, op.outs
        x, out = self._operand(x, self._hidden), self._loop.chunk(logits, logits.shape[1:])
        assert op.call is not None
        into = aten.addmm.out if bias else aten.mm.out
        args = [*map(self._operand, bias), x, self._operand(weight)]
        self._loop.ops.append(calling(op, loss_kernels.blank, [x, out.shape[1], out.dtype], out))
        product = calling(op, into, args, **op.call.kwargs, out=out)
        self._loop.ops.append(product._replace(writes=(len(args),)))
        self._chunks[logits] = out

    def _cross_entropy(self, op: Op) -> None:
        (loss, total), (_, labels, of_classes, reduction, ignored) = op.outs, arguments(op)
        assert loss.dtype is not None
        dtype, logits = summable(loss.dtype), self._chunks[self._scores]
        weights, each = (self._like_labels(labels.shape, dtype) for _ in range(2))
        self._done.reads.extend((v, self._at) for v in op.reads[1:])
        self._prepare(loss_kernels.row_weights, [labels, ignored, of_classes, dtype], weights)
        self._prepare(loss_kernels.reduced, [weights, 1, total.dtype], total)
        divisor: Value | int = 1
        if reduction == _MEAN:
            divisor = self._prepare(aten.sum.default, [weights], self._like_labels((), dtype))

        readers = (self._ops[i] for i in self._head.places if i > self._at)
        later = (v for reader in readers for v in reader.reads if self._chunks.get(v) is logits)
        if logits.dtype != dtype or any(self._head.wide[v].stage is Stage.LOGITS for v in later):
            source, logits = logits, self._loop.chunk(logits, logits.shape[1:], dtype)
            self._loop.ops.append(calling(op, loss_kernels.widened, [source], logits))
        self._chunks[self._scores] = logits
        labels, weights = (self._loop.operand(v, Part.CHUNK) for v in (labels, weights))
        args = [logits, labels, ignored, weights, self._scale(divisor, dtype)]
        losses = self._loop.result(each, Part.CHUNK, self._loop.chunk(each, ()))
        self._loop.ops.append(
            calling(op, loss_kernels.cross_entropy_, args, losses)._replace(writes=(0,))
        )
        if reduction == _NONE:
            finish = calling(op, aten._to_copy.default, [each], loss, dtype=loss.dtype)
        else:
            finish = calling(op, loss_kernels.reduced, [each, divisor, loss.dtype], loss)
        self._done.ops.append(finish)

    def _scale(self, divisor: Value | int, dtype: torch.dtype) -> Value | None:
        """What the body multiplies each row's gradient by, if the loss has a backward."""
        backward = aten.nll_loss_backward.default
        at = next((i for i in self._head.places if self._ops[i].target is backward), None)
        if at is None:
            return None
        cotangent = self._ops[at].reads[0]
        if not self._early:
            self._done.reads.append((cotangent, at))
        elif cotangent.shape or any(v.dtype == torch.float16 for v in self._head.wide):
            raise _UnsuitedError  # Without the loss's scale, float16 would lose small gradients.
        else:
            self._late_factor, one = cotangent, self._like_labels((), dtype)
            cotangent = self._prepare(aten.ones.default, [()], one, dtype=dtype, device=one.device)
        scale = self._like_labels(
            cotangent.shape, dtype if isinstance(divisor, Value) else cotangent.dtype
        )
        self._prepare(aten.div.Tensor, [cotangent, divisor], scale)
        return self._loop.operand(scale, Part.CHUNK if scale.shape else Part.WHOLE)

    def _gradient(self, op: Op) -> None:
        """One of the projection's two products in backward."""
        (left, right), (out,), loop = op.reads, op.outs, self._loop
        if left in self._chunks and not self._head.wide[left].transposed:
            source = self._untransposed(right)
            weight = loop.transposed(op, self._operand(source)) if source else self._operand(right)
            part = loop.result(
                self._finished(op, out.dtype), self._hidden, loop.chunk(out, out.shape[1:])
            )
            loop.ops.append(calling(op, op.target, [self._chunks[left], weight], part))
            return
        if left in self._chunks:
            a, b = self._chunks[left], self._operand(right, self._hidden)
        elif source := self._untransposed(left):
            a, b = self._operand(source, self._hidden), self._chunks[right]
        else:
            raise _UnsuitedError
        total, a = self._sum(op), loop.transposed(op, a)
        if total.dtype == out.dtype:
            loop.ops.append(writing(op, aten.addmm_.default, [total, a, b]))
        else:
            loop.ops.append(calling(op, op.target, [a, b], part := out.twin()))
            loop.ops.append(writing(op, aten.add_.Tensor, [total, part]))

    def _sum(self, op: Op) -> Value:
        """The running sum of the result of `op` over chunks, in 32 bits at least."""
        assert op.outs[0].dtype is not None
        total = self._finished(op, summable(op.outs[0].dtype))
        return self._loop.result(total, Part.WHOLE, total.twin())

    def _finished(self, op: Op, dtype: torch.dtype | None) -> Value:
        """The result of the loop that becomes the gradient which `op` gave."""
        (out,) = op.outs
        finish = self._done.later.setdefault(self._at, []) if self._early else self._done.ops
        made = out if dtype == out.dtype else dataclasses.replace(out, dtype=dtype)
        if self._late_factor is not None:
            finish.append(writing(op, aten.mul_.Tensor, [made, self._late_factor]))
        if made is not out:
            finish.append(calling(op, aten._to_copy.default, [made], out, dtype=out.dtype))
        return made

    def _index(self) -> Value:
        """The row of the projection that each row of the loss comes from.

        It is a column of numbers that goes through the same views as the logits.
        """
        x = self._ops[self._at].reads[-2]
        index = self._prepare(loss_kernels.row_numbers, [x], self._like_labels((x.shape[0], 1)))
        for op in (self._ops[i] for i in self._head.picks):
            args, out = arguments(op)[1:], self._like_labels((*op.outs[0].shape[:-1], 1))
            if op.target in RESHAPES:
                index = self._prepare(aten.reshape.default, [index, [*args[0][:-1], 1]], out)
            elif picks_rows(op):
                self._before.append(viewing(op, op.target, [index, *args], out))
                index = out
        return self._prepare(
            aten.reshape.default, [index, [-1]], self._like_labels(self._labels.shape)
        )

    def _prepare(self, target: Any, args: Sequence[Any], out: Value, **kwargs: Any) -> Value:
        self._before.append(calling(self._ops[self._head.loss], target, args, out, **kwargs))
        return out

    def _like_labels(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> Value:
        dense = Value.dense(shape, dtype or torch.int64, self._labels.device)
        return dataclasses.replace(dense, symbolic=self._labels.symbolic and bool(shape))

    def _operand(self, value: Value, part: Part = Part.WHOLE) -> Value:
        self._done.reads.append((value, self._at))
        return self._loop.operand(value, part)

    def _cast(self, like: Op, x: Value, dtype: torch.dtype | None) -> Value:
        if x.dtype == dtype:
            return x
        out = self._loop.chunk(x, x.shape[1:], dtype)
        self._loop.ops.append(calling(like, aten._to_copy.default, [x], out, dtype=dtype))
        return out

    def _untransposed(self, value: Value) -> Value | None:
        maker = self._ops[self._flow.made[value]] if value in self._flow.made else None
        return maker.reads[0] if maker and maker.target is aten.t.default else None
