"""What the recorder and the passes know about torch's operators."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.plan.ir.graph import Call, Op, Ref, Target, Value
from fshard.utils import torch_compat
from fshard.utils.errors import CannotRecordError, user_frame

aten = torch.ops.aten

_UNDECLARED_VIEWS = ("_unsafe_view.", "unsafe_split")


@functools.cache
def is_silent(op: Any) -> bool:
    """Whether `op` only asks about a tensor's metadata, or only labels a profile."""
    asks = op.__name__.startswith(("sym_size", "sym_stride"))
    return asks or op.namespace in ("prim", "profiler")


def is_below_zero(op: Any, args: Sequence[Any]) -> bool:
    return op is aten.lt.Scalar and isinstance(args[1], int | float) and args[1] <= 0


@functools.cache
def view_for(op: Any) -> Any:
    """The view that does what `op` does to metadata in place, if `op` is of that kind."""
    if torch.Tag.inplace_view not in op.tags:
        return None
    name, overload = op.__name__.split(".")
    view = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
    return view if view is not None and view.is_view else None


def base_of(op: Any, operands: Sequence[Any], results: Sequence[Any]) -> int | None:
    """Which of `operands` the results of `op` are views of, if any."""
    if op.is_view or op.__name__.startswith(_UNDECLARED_VIEWS):
        return 0 if operands else None  # A Python number can stand in for the tensor.
    made = {torch_compat.storage_id(x) for x in results if isinstance(x, Tensor)}
    tensors = ((i, x) for i, x in enumerate(operands) if isinstance(x, Tensor))
    return next((i for i, x in tensors if torch_compat.storage_id(x) in made), None)


def restride(x: Tensor, size: Sequence[int], stride: Sequence[int], shift: int) -> Tensor:
    return x.as_strided(size, stride, x.storage_offset() + shift)


def is_rearrangement(op: Op) -> bool:
    """Whether `op` only views, casts or copies its first read, so that it can be done again."""
    copies = op.target is aten._to_copy.default or op.target is aten.clone.default
    others = all(value.dtype is None for value in op.reads[1:])
    return (copies or op.base == 0) and others and not op.writes and not op.impure


def is_cast(op: Op) -> bool:
    """Whether `op` changes nothing but a tensor's dtype."""
    if op.target is not aten._to_copy.default:
        return False
    before, after = op.reads[0], op.outs[0]
    return (before.stride, before.device) == (after.stride, after.device)


def check_traceable(op: Any, kwargs: Mapping[str, Any]) -> None:
    if op.namespace in ("c10d", "_c10d_functional"):
        why = (
            "torch.distributed's collectives cannot be planned. Use fshard's own, such as "
            "fshard.psum, or call this outside jit."
        )
    elif kwargs.get("generator") is not None:
        why = (
            "a plan cannot follow the state of a torch.Generator. Use torch's default generator, "
            "or draw outside jit and pass the result as an argument."
        )
    elif op.overloadpacket is aten.set_:
        why = "a plan cannot follow `set_`. Use the other tensor, or copy from it."
    else:
        return
    raise CannotRecordError(f"{user_frame()}: {why}")


def check_plain_dense(x: Tensor, subject: str) -> None:
    plain = type(x).__torch_dispatch__ is Tensor.__torch_dispatch__
    if not plain or x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise CannotRecordError(
            f"{subject} is a {type(x).__name__} with layout {x.layout}, and jit records only "
            "plain dense tensors. Convert it."
        )


# Reading an operation's arguments, and writing new operations.


def arguments(op: Op) -> list[Any]:
    """The positional arguments of `op`, with its values in their places."""
    return [_resolved(op, x) for x in (op.reads if op.call is None else op.call.args)]


def named_arguments(op: Op) -> dict[str, Any]:
    """All the arguments that one of torch's operators was given, by name."""
    assert op.call is not None
    names = (name for name, _ in torch_compat.parameters(op.aten))
    given = dict(zip(names, op.call.args, strict=False), **op.call.kwargs)
    return {name: _resolved(op, x) for name, x in given.items()}


def _resolved(op: Op, x: Any) -> Any:
    if isinstance(x, Ref):
        return op.reads[x.place]
    return [_resolved(op, member) for member in x] if isinstance(x, list | tuple) else x


def calling(
    like: Op, target: Target, args: Iterable[Any], out: Value | None = None, /, **kwargs: Any
) -> Op:
    """`out = target(*args, **kwargs)`, attributed as `like` is."""
    reads: list[Value] = []

    def referred(x: Any) -> Any:
        if isinstance(x, Value):
            reads.append(x)
            return Ref(len(reads) - 1)
        return list(map(referred, x)) if isinstance(x, list | tuple) else x

    args, kwargs = list(map(referred, args)), {name: referred(x) for name, x in kwargs.items()}
    call = Call(args, kwargs, "_" if out is None else "{}")
    return like.sibling(target, reads, [] if out is None else [out])._replace(call=call)


def viewing(like: Op, target: Target, args: Iterable[Any], out: Value) -> Op:
    """`calling`, where the result is a view of the first argument."""
    return calling(like, target, args, out)._replace(base=0)


def writing(like: Op, target: Target, args: Iterable[Any]) -> Op:
    """`calling`, where the first argument is changed in place."""
    return calling(like, target, args)._replace(writes=(0,))


# How the dims of a tensor are ordered in memory.


def dim_order(stride: Sequence[int]) -> tuple[int, ...]:
    """The dims from the outermost to the innermost."""
    return tuple(sorted(range(len(stride)), key=lambda dim: -stride[dim]))


def is_dense(shape: Sequence[int], stride: Sequence[int], order: Sequence[int]) -> bool:
    """Whether the elements lie in that `order` of dims, with no gaps and no repeats."""
    extent = 1
    for dim in reversed(order):
        if shape[dim] > 1 and stride[dim] != extent:
            return False
        extent *= shape[dim]
    return True


def is_permuted(shape: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether some dim lies outside an earlier one, as after a transpose or in channels-last."""
    steps = [step for size, step in zip(shape, stride, strict=True) if size > 1 and step]
    return steps != sorted(steps, reverse=True)
