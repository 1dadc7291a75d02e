"""For each operator: given which dims of one of its tensors count the rows, those of the others.

Most rules name each dim of each tensor, as einsum does. `None` names a dim that cannot be split.
"""

import enum
import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from fshard.plan.ir.aten_ops import named_arguments
from fshard.plan.ir.graph import Op, Value
from fshard.utils.torch_compat import OpOverload


class Pick(NamedTuple):
    """Some of a run of rows. Seen as (outer, size, inner), they are `kept` along the middle."""

    outer: int
    size: int
    inner: int
    kept: range

    @property
    def length(self) -> int:
        return self.outer * len(self.kept) * self.inner


Space = tuple[Pick, ...]
"""How a tensor's rows were taken from all of them, as when logits are shifted."""


class Rows(NamedTuple):
    """The role of a tensor of which each tile has some rows."""

    dims: tuple[int, ...]
    """The dims that, flattened in this order, count the rows. None has size 1."""
    space: Space = ()
    broadcast: bool = False
    """Whether it is an operand that lacks some of those dims. They are then its result's."""


class Shared(enum.Enum):
    WHOLE = "an operand that every tile reads"
    SUM = "a result that every tile adds to"


Role = Rows | Shared
_Names = list[int | str | None]


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


PRODUCTS = {"mm": "ik kj ij", "addmm": "ij i. .j ij", "bmm": "bik bkj bij", "mv": "ik k i"}
PRODUCTS |= {"matmul": "bi. .j bij"}
RESHAPES = _words("view _unsafe_view reshape alias detach squeeze unsqueeze")
FACTORIES = _words("zeros ones full empty empty_strided")
SPLITS = _words("slice select split split_with_sizes unbind")
OVERLAYS = _words("slice_scatter select_scatter")
"""Joins that take the rest of their result from their first operand."""
JOINS = OVERLAYS | _words("slice_backward select_backward cat stack")
SUMS = _words("sum nansum mean")
_REDUCTIONS = SUMS | _words(
    "amax amin aminmax max min argmax argmin logsumexp prod any all count_nonzero median var std "
    "var_mean std_mean norm linalg_vector_norm"
)
_UNTAGGED_POINTWISE = FACTORIES | _words(
    "_to_copy copy clone expand fill zero masked_fill floor_divide rsub zeros_like ones_like "
    "full_like empty_like hardswish log_sigmoid_forward elu_backward hardsigmoid_backward "
    "hardswish_backward hardtanh_backward hardshrink_backward leaky_relu_backward "
    "log_sigmoid_backward softplus_backward softshrink_backward mish_backward"
)
ELEMENTWISE_LOSSES = _words(
    "mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits"
)
"""These and their backward are pointwise if they do not reduce."""
_ALONG_A_DIM = _words(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum "
    "cumprod cummax cummin logcumsumexp sort topk kthvalue mode glu glu_backward gather scatter "
    "scatter_add scatter_reduce flip roll"
)
_INDEXED = _words("index_select index_add index_fill index index_put")
NORMS = _words(
    "native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"
)


def kind(op: Op) -> str:
    """The name of one of torch's operators, without its overload. Anything else has none."""
    return _kind(op.target) if isinstance(op.target, OpOverload) else ""


@functools.cache
def _kind(target: OpOverload) -> str:
    return target.__name__.partition(".")[0] if target.namespace == "aten" else ""


def is_pointwise(op: Op) -> bool:
    if kind(op).removesuffix("_backward") in ELEMENTWISE_LOSSES:
        return bool(named_arguments(op).get("reduction", 1) == 0)
    return kind(op) in _UNTAGGED_POINTWISE or bool(op.aten and torch.Tag.pointwise in op.aten.tags)


def roles(op: Op, place: int, rows: Rows) -> list[Role] | None:
    """The role of each read and then each result, if the one at `place` has these `rows`."""
    tensors = (*op.reads, *op.outs)
    pure = op.aten and op.outs and not (op.impure or op.writes or op.is_random)
    if not pure or any(v.dtype is None for v in op.outs) or any(v.offload for v in tensors):
        return None
    if len({v.device for v in tensors if v.shape}) > 1:
        return None
    if kind(op) in RESHAPES:
        return _reshaped(op, place, rows)
    if kind(op) in SPLITS | JOINS and (found := _across_rows(op, place, rows)):
        return found
    names = dim_names(op)
    if names is None or [len(v.shape) for v in tensors] != list(map(len, names)):
        return None
    return _by_name(op, names, place, rows)


def _by_name(op: Op, names: list[_Names], place: int, rows: Rows) -> list[Role] | None:
    tensors, pointwise = (*op.reads, *op.outs), is_pointwise(op)
    sizes = {names[place][dim]: tensors[place].shape[dim] for dim in rows.dims}
    if None in sizes:
        return None
    found: list[Role] = []
    for i, (value, own) in enumerate(zip(tensors, names, strict=True)):
        is_read, is_bias = i < len(op.reads), i == 0 and kind(op) == "addmm"
        broadcasts = is_read and (pointwise or is_bias)
        shared = {name: value.shape[own.index(name)] for name in sizes if name in own}
        if shared == sizes:
            found.append(rows._replace(dims=tuple(map(own.index, sizes))))
        elif broadcasts and math.prod(shared.values()) > 1:
            found.append(Rows(tuple(map(names[-1].index, sizes)), rows.space, broadcast=True))
        elif (shared and not broadcasts) or value.symbolic or (pointwise and not is_read):
            return None
        else:
            found.append(Shared.WHOLE if is_read else Shared.SUM)
    return found


def dim_names(op: Op) -> list[_Names] | None:
    """The names of the dims of each read and then each result, if `op` has a rule."""
    name, tensors = kind(op), (*op.reads, *op.outs)
    ndim = max(len(v.shape) for v in tensors)
    every: _Names = list(range(ndim))
    if is_pointwise(op):
        return [every[ndim - len(v.shape) :] for v in tensors]
    if name in PRODUCTS:
        words = PRODUCTS[name].split()
        if name == "addmm":  # The bias may lack leading dims.
            words[0] = words[0][2 - len(op.reads[0].shape) :]
        return [[None if letter == "." else letter for letter in word] for word in words]
    args = named_arguments(op)
    if name in ("t", "transpose", "permute") and ndim:
        order = [dim % ndim for dim in args.get("dims", every)]
        if name != "permute":
            first, second = args.get("dim0", 0), args.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        return [every, order]
    dims = worked_dims(op)
    if dims is None:
        return None
    kept: _Names = [None if dim in dims else dim for dim in every]
    dropped: _Names = [dim for dim in kept if dim is not None]
    names = [kept if len(v.shape) == ndim else dropped if v.shape else [] for v in tensors]
    if name in SUMS:
        names[0] = every
    for i, value in enumerate(tensors):
        if name in _INDEXED and i == 1:
            names[i] = [None]
        elif name in NORMS and len(value.shape) < ndim:  # A weight, a bias or a gradient of one.
            names[i] = [None for _ in value.shape]
    return names


def worked_dims(op: Op) -> Collection[int] | None:
    """The dims along which `op` works, if it treats each place in the others alone."""
    name, args = kind(op), named_arguments(op)
    ndim = max(len(v.shape) for v in (*op.reads, *op.outs))
    if not ndim:
        return None
    if name in NORMS:
        return range(ndim - len(args["normalized_shape"]), ndim)
    if name == "constant_pad_nd":
        return range(ndim - len(args["pad"]) // 2, ndim)
    if name in ("index", "index_put"):
        *skipped, last = args["indices"]
        one = not any(skipped) and last is not None and len(last.shape) == 1
        return [len(skipped)] if one and last.dtype in (torch.int32, torch.int64) else None
    if name in _ALONG_A_DIM | _INDEXED:
        default = None if name == "roll" else -1
    elif name in SPLITS | JOINS:
        default = 0
    elif name in _REDUCTIONS:
        default = None
    else:
        return None
    given = args.get("dim", args.get("dims", default))
    dims = [given] if isinstance(given, int) else given or range(ndim)
    return {dim % ndim for dim in dims}


# Operators that regroup the rows, or take some of them.


def _reshaped(op: Op, place: int, rows: Rows) -> list[Role] | None:
    """Rows stay rows if the dims before them, and those after, keep their number of elements."""
    known, other = (op.outs[0], op.reads[0]) if place else (op.reads[0], op.outs[0])
    if known.dtype != other.dtype or list(rows.dims) != sorted(rows.dims):
        return None
    first, last = (math.prod(known.shape[:dim]) for dim in (rows.dims[0], rows.dims[-1] + 1))
    before = [math.prod(other.shape[:dim]) for dim in range(len(other.shape) + 1)]
    dims = tuple(d for d, n in enumerate(other.shape) if n > 1 and first <= before[d] < last)
    if not _are_adjacent(known, rows) or not dims or not {first, last} <= set(before):
        return None
    theirs = rows._replace(dims=dims)
    source, result = (theirs, rows) if place else (rows, theirs)
    return [source, *(Shared.WHOLE for _ in op.reads[1:]), result]


def _are_adjacent(value: Value, rows: Rows) -> bool:
    between = range(min(rows.dims), max(rows.dims))
    return all(dim in rows.dims or value.shape[dim] == 1 for dim in between)


def whole_place(op: Op) -> int:
    """Among the tensors of a split or a join, the one that the others are parts of."""
    return 0 if kind(op) in SPLITS else len(op.reads)


def _wholes(op: Op) -> list[int]:
    return [0, whole_place(op)] if kind(op) in OVERLAYS else [whole_place(op)]


def _across_rows(op: Op, place: int, rows: Rows) -> list[Role] | None:
    """The roles of a split or a join, if its dim is one of those that count the rows."""
    tensors = (*op.reads, *op.outs)
    (dim,), whole = worked_dims(op) or (), tensors[whole_place(op)]
    if place in _wholes(op):
        return _parts(op, dim, rows)
    dims = list(rows.dims)
    if len(tensors[place].shape) < len(whole.shape):
        dims = [d + 1 if d >= dim else d for d in dims]
    # A part with one place along `dim` does not say where that dim comes in the order.
    orders = [dims] if dim in dims else [[*dims[:i], dim, *dims[i:]] for i in range(len(dims) + 1)]
    for order, space in itertools.product(orders, (rows.space[:-1], rows.space)):
        found = _parts(op, dim, Rows(tuple(order), space))
        if found and found[place] == rows:
            return found
    return None


def _parts(op: Op, dim: int, rows: Rows) -> list[Role] | None:
    """`_across_rows`, given the `rows` of the whole."""
    tensors, wholes = (*op.reads, *op.outs), _wholes(op)
    whole, parts = (
        tensors[wholes[0]],
        {i: v for i, v in enumerate(tensors) if i not in wholes and v.dtype},
    )
    if dim not in rows.dims or whole.shape[dim] < 2 or not _are_adjacent(whole, rows):
        return None
    if any(v.dtype != whole.dtype or 0 in v.shape for v in parts.values()):
        return None
    drops_dim = all(len(v.shape) < len(whole.shape) for v in parts.values())
    spans = _spans(op, whole.shape[dim], [1 if drops_dim else v.shape[dim] for v in parts.values()])
    if spans is None:
        return None
    grid, axis = [whole.shape[d] for d in rows.dims], rows.dims.index(dim)
    found: list[Role] = [rows if i in wholes else Shared.WHOLE for i in range(len(tensors))]
    for i, kept in zip(parts, spans, strict=True):
        dims = [d for d in rows.dims if d != dim or len(kept) > 1]
        if not dims:
            return None
        pick = Pick(math.prod(grid[:axis]), grid[axis], math.prod(grid[axis + 1 :]), kept)
        space = rows.space if len(kept) == pick.size else (*rows.space, pick)
        found[i] = Rows(tuple(d - 1 if drops_dim and d > dim else d for d in dims), space)
    return found


def _spans(op: Op, size: int, lengths: Sequence[int]) -> list[range] | None:
    """Which of `size` places each part has. A bound that is dynamic follows from the lengths."""
    args, places = named_arguments(op), range(size)
    if kind(op).startswith("select"):
        return None if isinstance(args["index"], Value) else [places[args["index"] :][:1]]
    if not kind(op).startswith("slice"):
        ends = itertools.accumulate(lengths, initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))
    start, end, step = args.get("start"), args.get("end"), args.get("step", 1)
    if not isinstance(start, Value) and not isinstance(step, Value):
        return [places[start::step][: lengths[0]]]
    return [places[:end][-lengths[0] :]] if step == 1 and not isinstance(end, Value) else None


# Backward is linear in its cotangent. So rows of zeros stay zeros, and a factor can come last.


_LINEAR_IN_FIRST = RESHAPES | SPLITS | SUMS
_LINEAR_IN_FIRST |= _words("t transpose permute expand clone _to_copy neg gather index_select")
_TERMS = {
    "add": ("self", "other"),
    "sub": ("self", "other"),
    "where": ("self", "other"),
    "masked_fill": ("self", "value"),
    **dict.fromkeys(("scatter", "scatter_add", *OVERLAYS), ("self", "src")),
}
"""Operators that are linear in these arguments together."""


def is_linear(op: Op, varying: Collection[Value], zeros: Collection[Value]) -> bool:
    """Whether multiplying the `varying` operands by a number multiplies the results by it."""
    name, count = kind(op), sum(v in varying for v in op.reads)
    if not count or not all(v.dtype and v.dtype.is_floating_point for v in op.outs):
        return False
    args = named_arguments(op) if name else {}
    if name in ("mul", "mm", "bmm", "mv", "matmul"):
        return count == 1
    if name in _TERMS or name in ("cat", "stack"):
        terms = args.get("tensors") or [args.get(term) for term in _TERMS[name]]
        return "reduce" not in args and all(x in varying or x in zeros or x == 0 for x in terms)
    divides = name == "div" and args.get("rounding_mode") is None
    first_only = divides or name in _LINEAR_IN_FIRST or "_backward" in name
    first = next(iter(args.values()), None)
    return first_only and count == 1 and isinstance(first, Value) and first in varying


def gives_zeros(op: Op) -> bool:
    if kind(op) == "scalar_tensor":
        return bool(named_arguments(op)["s"] == 0)
    return kind(op) in ("zeros", "zeros_like")
