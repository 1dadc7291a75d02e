"""Gives a fake result the order of dims that the real kernel's would have.

For permuted operands, many of torch's fake kernels claim another: batch norm of a transposed tensor
is contiguous, and its fake is transposed. The plan copies each result into the order that was
recorded, so that no kernel reads it wrongly. But the function can tell the order too. It decides
whether `view` works, whether `contiguous` copies, and which element gets which draw of a dropout.
So the real kernel is asked, on small operands.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.plan.ir.aten_ops import dim_order, is_dense, is_permuted
from fshard.plan.trace.symbolic_shapes import SYMBOLIC, hint
from fshard.utils import dispatch, torch_compat

_MOST_ELEMENTS = 2**16
"""In an operand of the real kernel."""
_TRUSTED = ("mm.", "convolution", "attention", "backward")
"""Parts of names. These are slow, or check too little to be given other sizes than they expect."""


class _Form(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def reordered(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
    """`result`, which `op` made anew, with a new fake for each tensor whose order is wrong."""
    if not _may_ask(op) or "device" in kwargs:
        return result
    forms = list(map(_form, dispatch.tensors_in([args, list(kwargs.values())])))
    if not any(is_permuted(x.shape, x.stride) and x.device.type != "meta" for x in forms):
        return result
    # On a GPU, a bad index would end the process.
    has_indices = any(not (x.dtype.is_floating_point or x.dtype.is_complex) for x in forms)
    if has_indices and torch.Tag.pointwise not in op.tags and forms[0].device.type != "cpu":
        return result
    most = _largest_size([x.shape for x in forms])
    reals = _real_results(op, _shrunk(args, most), tuple(kwargs), _shrunk([*kwargs.values()], most))
    fakes = [result] if isinstance(result, Tensor) else result
    if len(reals) != len(fakes):
        return result
    fakes = list(map(_like, fakes, reals))
    return fakes[0] if isinstance(result, Tensor) else type(result)(fakes)


@functools.cache
def _may_ask(op: Any) -> bool:
    names = [name for name, _ in torch_compat.parameters(op)]
    moves_generator = dispatch.is_random(op) and "generator" not in names
    unsuited = moves_generator or torch.Tag.dynamic_output_shape in op.tags
    return op.namespace == "aten" and not unsuited and not any(x in op.__name__ for x in _TRUSTED)


def _form(x: Tensor) -> _Form:
    return _Form(tuple(map(hint, x.shape)), tuple(map(hint, x.stride())), x.dtype, x.device)


def _largest_size(shapes: Sequence[Sequence[int]]) -> int:
    """One limit for all dims, so that sizes which were equal stay so."""
    most = _MOST_ELEMENTS
    while most > 2 and max(math.prod(min(n, most) for n in x) for x in shapes) > _MOST_ELEMENTS:
        most //= 2
    return most


def _shrunk(x: Any, most: int) -> Any:
    """An argument in which no tensor has a size over `most`. Order, gaps and repeats stay."""
    if isinstance(x, list | tuple):
        return tuple(_shrunk(member, most) for member in x)
    if not isinstance(x, Tensor):
        return x.node.hint if isinstance(x, SYMBOLIC) else x
    form = _form(x)
    shape, stride = tuple(min(n, most) for n in form.shape), [0] * x.ndim
    extent = small = 1
    for dim in reversed(dim_order(form.stride)):
        if form.stride[dim]:
            stride[dim] = small + (form.stride[dim] > extent)
            extent, small = form.stride[dim] * form.shape[dim], stride[dim] * shape[dim]
    return form._replace(shape=shape, stride=tuple(stride))


@functools.lru_cache(maxsize=1024)
def _real_results(op: Any, args: Any, names: Sequence[str], values: Any) -> list[_Form | None]:
    """There are none if the smaller operands do not suit `op`, or would give a large result."""

    def run(device: str | None) -> Sequence[Any]:
        def made(x: Any) -> Any:
            if not isinstance(x, _Form):
                return list(map(made, x)) if isinstance(x, tuple) else x
            span = 1 + sum(n * step for n, step in zip(x.shape, x.stride, strict=True))
            fill = x.dtype.is_floating_point  # A valid probability or divisor, or else index.
            filled = torch.full((span,), fill, dtype=x.dtype, device=device or x.device)
            return filled.as_strided(x.shape, x.stride)

        operands, options = made(args), dict(zip(names, made(values), strict=True))
        if dispatch.is_random(op) and not device:
            options["generator"] = torch.Generator(dispatch.tensors_in(operands)[0].device)
        result = op(*operands, **options)
        return [result] if isinstance(result, Tensor) else result

    with torch_compat.no_dispatch_modes(), torch_compat.no_transforms(), torch_compat.no_autocast():
        try:
            if any(x.numel() > 64 * _MOST_ELEMENTS for x in dispatch.tensors_in(run("meta"))):
                return []
            return [_form(x) if isinstance(x, Tensor) else None for x in run(None)]
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return []


def _like(fake: Any, real: _Form | None) -> Any:
    if real is None or not isinstance(fake, Tensor):
        return fake
    form, order = _form(fake), dim_order(real.stride)
    alike = [min(n, 2) for n in form.shape] == [min(n, 2) for n in real.shape]
    if not alike or not is_dense(*real[:2], order) or is_dense(*form[:2], order):
        return fake
    return torch.empty_permuted(fake.shape, order, dtype=fake.dtype, device=fake.device)
