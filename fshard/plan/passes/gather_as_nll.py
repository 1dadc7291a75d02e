"""Rewrites `log_probs.gather(-1, labels)` as the `nll_loss` that it is, for `chunk_loss` to find.

The result need not be fit to run: it is kept only if the loop then replaces all of the head.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import arguments, calling, viewing
from fshard.plan.ir.graph import Op, Program, Value, rearranged
from fshard.plan.passes.simplify import drop_unread

aten = torch.ops.aten

_NO_LABEL = -(2**62)
"""An `ignore_index` that ignores nothing."""


def picks_one_class(op: Op) -> bool:
    if op.target is not aten.gather.default or (op.call and op.call.kwargs):
        return False
    scores, dim, labels = arguments(op)
    last = len(scores.shape) > 1 and dim in (-1, len(scores.shape) - 1)
    return last and labels.shape == (*scores.shape[:-1], 1)


def as_nll(program: Program, gather: Op) -> tuple[Program, Op]:
    """The program with that gather and its backward rewritten, and the new `nll_loss_forward`."""
    flow, (scores, index), (out,) = Flow(program), gather.reads, gather.outs
    rows, width = math.prod(index.shape), scores.shape[-1]
    flat, labels, losses = _like(scores, rows, width), _like(index, rows), _like(out, rows)
    total, options = _like(out), [flat, labels, None, 0, _NO_LABEL]
    nll = calling(gather, aten.nll_loss_forward.default, options)._replace(outs=(losses, total))
    before = {
        flow.made[out]: [
            viewing(gather, aten.view.default, [scores, [-1, width]], flat),
            calling(gather, aten.reshape.default, [index, [-1]], labels),
            nll,
            calling(gather, _negated, [losses, index], out),
        ]
    }
    for i in flow.readers[index]:
        op = program.ops[i]
        if _is_backward(op, scores, program.ops, flow) and not flow.is_written(index):
            cotangent, wide = _like(out, rows), _like(flat, rows, width)
            before[i] = [
                calling(op, _negated, [op.reads[2], labels], cotangent),
                calling(op, aten.nll_loss_backward.default, [cotangent, *options, total], wide),
                viewing(op, aten.view.default, [wide, scores.shape], op.outs[0]),
            ]
    rewritten = program.running(rearranged(program.ops, before, before))
    return drop_unread(rewritten, aten.new_zeros.default), nll


def _is_backward(op: Op, scores: Value, ops: Sequence[Op], flow: Flow) -> bool:
    """Whether `op` scatters a value for each row into zeros like the scores."""
    if op.target is not aten.scatter_add.default:
        return False
    zeros, dim, index, source = arguments(op)
    maker = ops[flow.made[zeros]].target if zeros in flow.made else None
    blank = maker is aten.new_zeros.default and not flow.is_written(zeros)
    alike = (zeros.shape, source.shape) == (scores.shape, index.shape)
    return blank and alike and op.backward and dim in (-1, len(scores.shape) - 1)


def _like(value: Value, *shape: int) -> Value:
    assert value.dtype is not None
    dense = Value.dense(shape, value.dtype, value.device)
    return dataclasses.replace(dense, symbolic=value.symbolic and bool(shape))


def _negated(x: Tensor, like: Tensor) -> Tensor:
    return x.neg().reshape(like.shape)
