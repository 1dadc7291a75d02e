"""Whether a call of torch treats each element alone, so that on a shard it gives a shard.

A function such as `dropout` or `kaiming_uniform_` is made of operators, and may read its operand's
size on the way. So we try it on tensors that have no values, at two sizes. It is elementwise if it
runs only elementwise operators, and runs the same ones with the same numbers both times.
"""

import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from fshard.utils import dispatch, torch_compat

SIZE_QUERIES = frozenset[Any](
    [Tensor.size, Tensor.numel, Tensor.nelement, Tensor.__len__, Tensor.stride, torch.numel]
    + [getattr(Tensor, name).__get__ for name in ("shape", "nbytes")]
)

_UNTAGGED = {
    *("alias", "clone", "copy", "detach", "fill", "lift_fresh", "masked_fill", "to_copy", "where"),
    *("zero", "empty_like", "full_like", "ones_like", "zeros_like", "scalar_tensor"),
    *("rsub", "floor_divide", "complex", "polar", "hardswish"),
    *("rand_like", "randn_like", "randint_like", "bernoulli", "native_dropout", "normal"),
    *("uniform", "exponential", "random"),
}
"""Elementwise operators that torch does not tag as pointwise. To miss one costs only time."""


class Operand(NamedTuple):
    """Stands for a tensor. `split` are its dims that are cut into shards."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    split: tuple[int, ...]
    is_shard: bool


class CallKind(enum.Enum):
    ELEMENTWISE = enum.auto()
    DRAWS = enum.auto()
    """Elementwise, with a draw for each element from torch's default generators."""
    OTHER = enum.auto()


def base_name(op: Any) -> str:
    return str(op.__name__.partition(".")[0].strip("_"))


def is_elementwise(op: Any, args: Sequence[Any]) -> bool:
    if base_name(op) == "index_put":  # As in `x[x < 0] = 0`.
        masks = [(x.dtype, x.shape) for x in args[1]]
        return masks == [(torch.bool, args[0].shape)] and not args[2].ndim
    is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.data_dependent_output not in op.tags
    return is_pointwise or base_name(op) in _UNTAGGED


def size_at(shape: Sequence[int], query: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """What one of `SIZE_QUERIES` would say if its tensor had that shape."""
    with torch_compat.no_torch_function_modes(), torch_compat.no_transforms():
        return query(_blank(shape, args[0].dtype), *args[1:], **kwargs)


@functools.lru_cache(4096)
def classify(func: Callable[..., Any], structure: optree.PyTreeSpec, *leaves: Any) -> CallKind:
    """What `func(*args, **kwargs)` does. That pair has `structure`, and `Operand`s for tensors."""
    try:
        with (
            torch.inference_mode(False),
            torch_compat.no_torch_function_modes(),
            torch_compat.no_transforms(),
        ):
            first, second = (_tried(func, structure, leaves, scale) for scale in (1, 3))
    except Exception:  # The call on real tensors raises again, if the fault is the user's.
        return CallKind.OTHER
    if first != second:
        return CallKind.OTHER
    draws = any(dispatch.is_random(op) for op, _ in first[0])
    return CallKind.DRAWS if draws else CallKind.ELEMENTWISE


def _tried(
    func: Callable[..., Any], structure: Any, leaves: Sequence[Any], scale: int
) -> tuple[list[tuple[Any, str]], str]:
    """The operators that run and the result, less their tensors. Raises if elements mix."""

    def scaled(x: Operand) -> Tensor:
        return _blank(
            [n * scale if i - len(x.shape) in x.split else n for i, n in enumerate(x.shape)],
            x.dtype,
        )

    made = [scaled(x) if isinstance(x, Operand) else x for x in leaves]
    pairs = [(x, y) for x, y in zip(leaves, made, strict=True) if isinstance(x, Operand)]
    whole = {id(y) for x, y in pairs if not x.is_shard}
    like, blank = next((x, y) for x, y in pairs if x.is_shard)
    ops: list[tuple[Any, str]] = []

    def handle(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        written = dispatch.written(op, args, kwargs)
        tensors = dispatch.tensors_in([args, list(kwargs.values())])
        if not is_elementwise(op, args) or kwargs.get("generator") or whole & set(map(id, written)):
            raise ValueError(op)
        ops.append((op, _without_tensors((args, kwargs))))
        if written:
            return written[0]
        dtype = kwargs.get("dtype") or next((x.dtype for x in tensors), torch.float32)
        return _blank(np.broadcast_shapes(*(x.shape for x in tensors)), dtype)

    args, kwargs = structure.unflatten(made)
    with dispatch.intercept(handle):
        result = func(*args, **kwargs)
    tail = min(like.split)
    if any(x.shape[tail:] != blank.shape[tail:] for x in dispatch.tensors_in(result)):
        raise ValueError(result)
    if result is None and id(args[0]) in whole:  # As in `x.data = shard`.
        raise ValueError(result)
    return ops, _without_tensors(result)


def _without_tensors(tree: Any) -> str:
    return repr([x for x in optree.tree_leaves(tree) if not isinstance(x, Tensor)])


def _blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    with torch_compat.no_dispatch_modes():
        return torch.empty(shape, dtype=dtype, device="meta")
