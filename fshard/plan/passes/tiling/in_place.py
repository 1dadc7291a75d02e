"""Makes a body hold fewer tiles and move fewer bytes. Its results stay the same.

For `log_softmax`, a gather from it and their backward, torch's kernels would hold three tiles: the
log-probabilities, a gradient that is zero but at the labels, and the logits' gradient. Here one is
overwritten in turn. On a GPU, Inductor does better still, once that gradient is a formula.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fshard.distributed.cpu_tuning import with_huge_pages
from fshard.plan.analysis.cost_model import with_workspace
from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import arguments, calling, viewing, writing
from fshard.plan.ir.graph import Op, Program, Ref, Value, rearranged
from fshard.plan.passes.simplify import eliminate_dead_code
from fshard.plan.passes.tiling.rules import gives_zeros, is_pointwise, kind, worked_dims
from fshard.plan.passes.tiling.writes import in_place_twin
from fshard.utils.tensors import summable

aten = torch.ops.aten


def cheaper(body: Program, *, compiled: bool) -> Program:
    for op in body.ops:
        if kind(op) == "_log_softmax" and (
            not compiled or op.outs[0].device == torch.device("cpu")
        ):
            body = _softmax_in_place(body, op) or body
    flow, rule = Flow(body), _one_hot if compiled else _overwriting
    ops = (new for op in body.ops for new in rule(op, body.ops, flow) or [op])
    return eliminate_dead_code(body.running(ops))


def _softmax_in_place(body: Program, op: Op) -> Program | None:
    ops, flow, (logits,), (scores,) = body.ops, Flow(body), op.reads, op.outs
    users = sorted(_users(scores, ops, flow))
    kinds = [kind(ops[i]) for i in users]
    if kinds not in (["gather"], ["gather", _BACKWARD], [_BACKWARD]):
        return None
    if flow.is_written(logits, after=flow.made[scores]):  # They will be read later than now.
        return None
    for other in (op, *(ops[i] for i in users)):
        if not _along_last(other) or other.reads[0].shape[-1] != logits.shape[-1]:
            return None
    assert scores.dtype is not None
    dtype, first = summable(scores.dtype), ops[users[0]]
    new: dict[int, list[Op]] = {i: [] for i in users}
    exps, sums = logits, Value.dense((*logits.shape[:-1], 1), dtype, logits.device)
    if logits.dtype != dtype or not _is_spent(logits, users[0], ops, flow):
        exps = Value.dense(logits.shape, dtype, logits.device)
        new[users[0]] += [blank_like(op, exps), writing(op, aten.copy_.default, [exps, logits])]
    index = first.reads[1] if kinds[0] == "gather" else None
    forward = calling(op, softmax_, [exps, index, scores.dtype])
    assert forward.call is not None
    outs, unpack = ((sums, *first.outs), "{}, {}") if index else ((sums,), "{}, _")
    call = forward.call._replace(unpack=unpack)
    new[users[0]].append(forward._replace(outs=outs, call=call, writes=(0,)))
    if kinds[-1] == _BACKWARD:
        last, (out,) = ops[users[-1]], ops[users[-1]].outs
        scatter = ops[flow.made[root]] if (root := flow.root(last.reads[0])) in flow.made else last
        if not _spreads(scatter, ops, flow) or not _is_reshape(last.reads[0], ops, flow):
            return None
        new[users[-1]].append(writing(last, softmax_backward_, [exps, sums, *scatter.reads[1:]]))
        gradient = out if out.dtype == dtype else Value.dense(out.shape, dtype, out.device)
        new[users[-1]].append(viewing(last, aten.reshape.default, [exps, out.shape], gradient))
        if gradient is not out:
            new[users[-1]].append(
                calling(last, aten._to_copy.default, [gradient], out, dtype=out.dtype)
            )
    return eliminate_dead_code(body.running(rearranged(ops, new, new)))


_BACKWARD = "_log_softmax_backward_data"


def _users(value: Value, ops: Sequence[Op], flow: Flow) -> Iterator[int]:
    """The positions that read `value` or a reshape of it, as often as they do."""
    for i in flow.readers[value]:
        yield from _users(ops[i].outs[0], ops, flow) if kind(ops[i]) == "reshape" else [i]


def _along_last(op: Op) -> bool:
    return worked_dims(op) == {len(op.reads[0].shape) - 1}


def _is_reshape(value: Value, ops: Sequence[Op], flow: Flow) -> bool:
    """Whether `value` has the elements of its root in their order, and its last dim."""
    root = flow.root(value)
    while value is not root and kind(ops[flow.made[value]]) == "reshape":
        if ops[flow.made[value]].reads[0].shape[-1] != value.shape[-1]:
            return False
        value = ops[flow.made[value]].reads[0]
    return value is root


def _is_spent(value: Value, at: int, ops: Sequence[Op], flow: Flow) -> bool:
    """Whether the body has computed `value`, and nothing reads it from that position on."""
    maker = ops[flow.made[root]] if (root := flow.root(value)) in flow.made else None
    computed = maker is not None and bool(maker.aten or maker.target is blank)
    return computed and _is_reshape(value, ops, flow) and flow.last_use(value) < at


def _spreads(op: Op, ops: Sequence[Op], flow: Flow) -> bool:
    """Whether `op` is the backward of a gather along the last dim."""
    if op.target is not aten.scatter_add.default or not _along_last(op):
        return False
    zeros, _, index, source = arguments(op)
    root = flow.root(zeros)
    is_blank = root in flow.made and gives_zeros(ops[flow.made[root]]) and not flow.is_written(root)
    return bool(is_blank and index.shape == source.shape and index.shape[:-1] == zeros.shape[:-1])


def _one_hot(op: Op, ops: Sequence[Op], flow: Flow) -> list[Op] | None:
    """The backward of a gather of one column, as a comparison, which Inductor can fuse."""
    if not _spreads(op, ops, flow) or op.reads[1].shape[-1] > 1:
        return None
    (_, index, source), (out,) = op.reads, op.outs
    columns = Value.dense(out.shape[-1:], torch.long, out.device)
    others, spread = Value.dense(out.shape, torch.bool, out.device), out.twin()
    return [
        calling(op, aten.arange.default, [out.shape[-1]], columns, device=out.device),
        calling(op, aten.ne.Tensor, [columns, index], others),
        viewing(op, aten.expand.default, [source, out.shape], spread),
        calling(op, aten.masked_fill.Scalar, [spread, others, 0], out),
    ]


def _overwriting(op: Op, ops: Sequence[Op], flow: Flow) -> list[Op] | None:
    """Pointwise work in the place of an operand that nothing reads afterwards."""
    if not op.aten or not is_pointwise(op) or op.writes or len(op.outs) != 1 or op.base is not None:
        return None
    (out,), args, target = op.outs, arguments(op), in_place_twin(op.aten)
    if (
        target is None
        or op.call is None
        or not args
        or not (out.dtype and out.dtype.is_floating_point)
    ):
        return None
    if any(isinstance(x, Ref) for x in op.call.kwargs.values()):
        return None
    commutes = op.target in (aten.mul.Tensor, aten.add.Tensor) and not op.call.kwargs
    for x, *others in [args, args[::-1]] if commutes else [args]:
        if isinstance(x, Value) and x.meta == out.meta:
            overlaps = any(v is not x and flow.root(v) is flow.root(x) for v in op.reads)
            if not overlaps and _is_spent(x, flow.made[out] + 1, ops, flow):
                write = calling(op, target, [x, *others], **op.call.kwargs)
                return [write._replace(writes=(0,)), viewing(op, aten.alias.default, [x], out)]
    return None


def blank_like(like: Op, out: Value) -> Op:
    return calling(like, blank, [out.shape, out.dtype, out.device], out)


# These run on real tensors.


def _few_numbers_a_row(op: Op) -> int:
    logits, *others = op.reads
    return 64 * logits.nbytes // (4 * logits.shape[-1]) + 4 * sum(v.nbytes for v in others)


@with_workspace(lambda op: 0)
def blank(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return with_huge_pages(torch.empty(shape, dtype=dtype, device=device))


@with_workspace(_few_numbers_a_row)
def softmax_(
    logits: Tensor, index: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Overwrites `logits` with a multiple of their softmax.

    Gives the sum of each row of that, and the log-probabilities at `index`.
    """
    logits.sub_(logits.amax(-1, keepdim=True))
    if index is None:
        return logits.exp_().sum(-1, keepdim=True), None
    picked = logits.gather(-1, index.reshape(*logits.shape[:-1], -1))
    sums = logits.exp_().sum(-1, keepdim=True)
    return sums, (picked - sums.log()).to(dtype).reshape(index.shape).contiguous()


@with_workspace(_few_numbers_a_row)
def softmax_backward_(exps: Tensor, sums: Tensor, index: Tensor, cotangent: Tensor) -> None:
    """Overwrites what `softmax_` left with the logits' gradient."""
    index, cotangent = (x.reshape(*exps.shape[:-1], -1) for x in (index, cotangent.to(exps.dtype)))
    exps.mul_(-cotangent.sum(-1, keepdim=True) / sums).scatter_add_(-1, index, cotangent)
