"""Finds a projection whose logits go only into a cross-entropy, and all that is done to them.

The search follows every reader of the logits, and of what is made from them, forward and backward.
It gives up at the first that does not treat each row alone.
"""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fshard.plan.analysis.dataflow import Flow
from fshard.plan.ir.aten_ops import arguments
from fshard.plan.ir.graph import Op, Value

aten = torch.ops.aten

RESHAPES = (aten.view.default, aten._unsafe_view.default)
SLICES = (aten.slice.Tensor, aten.slice_backward.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default)
_COPIES = (aten.clone.default, aten._to_copy.default)
_LINEAR = ("mul", "div", "neg", "tanh_backward", "sigmoid_backward")
"""Linear in a gradient that comes first, so that rows which the loss leaves out stay zero."""


class Stage(enum.Enum):
    LOGITS = enum.auto()
    LOG_PROBS = enum.auto()
    LOG_PROBS_GRADIENT = enum.auto()
    GRADIENT = enum.auto()
    RESULT = enum.auto()
    """The loss, or the gradient of an operand of the projection."""


class Rows(NamedTuple):
    """What a tensor with a column for each class is."""

    stage: Stage
    slices: tuple[Any, ...] = ()
    """How its rows were picked from those of the projection."""
    transposed: bool = False


class Head(NamedTuple):
    places: list[int]
    """The projection, and every operation that reads one of the `wide` values."""
    wide: dict[Value, Rows]
    loss: int
    picks: list[int]
    """The views that lead from the projection to the loss."""


def find_head(ops: Sequence[Op], flow: Flow, loss: int) -> Head | None:
    """The head that ends in the `nll_loss_forward` at `loss`."""
    path, width = [loss], ops[loss].reads[0].shape[-1]
    while (op := ops[path[-1]]).target not in _PRODUCTS:
        source = next((v for v in op.reads if len(v.shape) > 1 and v.shape[-1] == width), None)
        if op.call is None or source not in flow.made:
            return None
        path.append(flow.made[source])
    *bias, _, weight = op.reads
    if weight.symbolic or any(len(v.shape) > 1 for v in bias) or width < 2:
        return None
    picks = [i for i in reversed(path) if ops[i].target in (*RESHAPES, *SLICES)]
    head = Head([path[-1]], {op.outs[0]: Rows(Stage.LOGITS)}, loss, picks)
    waiting = set(flow.readers[op.outs[0]])
    while waiting:
        head.places.append(i := min(waiting))
        rows = _result(ops[i], ops[loss], head.wide)
        if rows is None or not _is_contained(ops[i], head.wide, flow):
            return None
        if rows.stage is not Stage.RESULT:
            head.wide.update(dict.fromkeys(ops[i].outs, rows))
            waiting.update(*(flow.readers[v] for v in ops[i].outs))
        waiting.remove(i)
    targets = [ops[i].target for i in head.places]
    once = all(targets.count(target) <= 1 for target in _STEPS)
    return head if loss in head.places and once else None


def picks_rows(op: Op) -> bool:
    """Whether a slice of the head, or its backward, leaves out rows. Else it changes nothing."""
    return bool(_slice(op)[0] != len(op.outs[0].shape) - 1)


def _slice(op: Op) -> tuple[Any, ...]:
    given = arguments(op)[1 if op.target is aten.slice.Tensor else 2 :]
    dim, start, end, step = given + [0, None, None, 1][len(given) :]
    return dim % len(op.outs[0].shape), start or 0, 2**63 - 1 if end is None else end, step


def _is_contained(op: Op, wide: dict[Value, Rows], flow: Flow) -> bool:
    """Whether `op` has no effect, except perhaps on all rows of the logits."""
    written = {wide.get(x) for v in op.written for x in (v, flow.root(v))}
    whole = len(written) < 2 and all(rows and rows.stage is Stage.LOGITS for rows in written)
    too_late = written and any(rows.stage is Stage.LOG_PROBS for rows in wide.values())
    return op.aten is not None and not op.impure and whole and not too_late


_STEPS = {
    aten._log_softmax.default: ([Stage.LOGITS], Stage.LOG_PROBS),
    aten.nll_loss_forward.default: ([Stage.LOG_PROBS], Stage.RESULT),
    aten.nll_loss_backward.default: ([Stage.LOG_PROBS], Stage.LOG_PROBS_GRADIENT),
    aten._log_softmax_backward_data.default: (
        [Stage.LOG_PROBS_GRADIENT, Stage.LOG_PROBS],
        Stage.GRADIENT,
    ),
}
"""The cross-entropy and its backward: what each operator takes and gives."""


def _result(op: Op, loss: Op, wide: dict[Value, Rows]) -> Rows | None:
    """What `op` gives, or `None` if it cannot be computed in chunks."""
    found = [wide[v] for v in op.reads if v in wide]
    rows, args = found[0], arguments(op)
    if op.target is aten.mm.default:
        whole = len(found) == 1 and rows[:2] == (Stage.GRADIENT, ())
        return Rows(Stage.RESULT) if whole and (args[0] in wide or not rows.transposed) else None
    if any(other.transposed or other.slices != rows.slices for other in found):
        return None
    if op.target is aten.t.default:
        return rows._replace(transposed=True)
    if op.target is aten.sum.dim_IntList:  # The gradient of a bias.
        ndim = len(args[0].shape)
        over_rows = {dim % ndim for dim in args[1] or ()} == set(range(ndim - 1))
        return Rows(Stage.RESULT) if over_rows and rows.stage is Stage.GRADIENT else None
    if op.target in _STEPS:
        takes, gives = _STEPS[op.target]
        if "softmax" in op.target.__name__:
            alike = args[-2] in (-1, len(args[0].shape) - 1)
        else:
            alike = op is loss or args[1:6] == arguments(loss)
        return rows._replace(stage=gives) if alike and [x.stage for x in found] == takes else None
    if any(len(v.shape) < 2 or v.shape[-1] != loss.reads[0].shape[-1] for v in op.outs):
        return None
    if op.target in (*RESHAPES, aten.clone.default, aten.alias.default):
        return rows
    return _sliced(op, rows) if op.target in SLICES else _elementwise(op, wide)


def _sliced(op: Op, rows: Rows) -> Rows | None:
    forward = op.target is aten.slice.Tensor
    how = (op.reads if forward else op.outs)[0].shape, _slice(op)
    if not picks_rows(op):
        return rows if op.reads[0].shape == op.outs[0].shape else None
    if forward != (rows.stage in (Stage.LOGITS, Stage.LOG_PROBS)):
        return None
    if forward:
        return rows._replace(slices=(*rows.slices, how))
    return rows._replace(slices=rows.slices[:-1]) if rows.slices[-1:] == (how,) else None


def _elementwise(op: Op, wide: dict[Value, Rows]) -> Rows | None:
    if not op.aten or not (op.target in _COPIES or torch.Tag.pointwise in op.aten.tags):
        return None
    first, *others = (wide[v] for v in op.reads if v in wide)
    shapes = {(v.shape, v.device) for v in (*op.reads, *op.outs) if v in wide or v in op.outs}
    foreign = any(v.symbolic or v.shape[:-1] not in ((), (1,)) for v in op.reads if v not in wide)
    if len(shapes) > 1 or foreign or any(rows.stage is not Stage.LOGITS for rows in others):
        return None
    linear = op.target in _COPIES or op.aten.__name__.partition(".")[0] in _LINEAR
    scaled = first.stage is Stage.GRADIENT and linear and op.reads[0] in wide
    return first if first.stage is Stage.LOGITS or scaled else None
