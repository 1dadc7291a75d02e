"""A step's matrix products and attention alone, which no way of training can beat."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import fshard
from fshard.utils import dispatch

_PRODUCTS = ("mm", "addmm", "bmm")


def limit(
    model: nn.Module, mesh: fshard.Mesh, *, dtype: torch.dtype | None
) -> Callable[[Tensor], Tensor]:
    """The first step notes those kernels. Later ones only run them, into memory that exists."""
    kernels: list[Callable[[], object]] = []
    tensors: dict[object, Tensor] = {}
    model.to(mesh.device)

    def kept(place: int, x: Any) -> Any:
        """Layers share their operands, so that the noted step holds little."""
        if not isinstance(x, Tensor):
            return x
        return tensors.setdefault((place, x.shape, x.stride(), x.dtype), x.detach())

    def note(op: Any, args: Any, kwargs: Any) -> Any:
        result, name = op(*args, **kwargs), op.overloadpacket.__name__
        if name in _PRODUCTS:
            out = kept(-1, torch.zeros_like(result))
            kwargs, op = {**kwargs, "out": out}, op.overloadpacket.out
        if name in _PRODUCTS or name.startswith("_scaled_dot_product"):
            kernels.append(functools.partial(op, *map(kept, range(len(args)), args), **kwargs))
        return result

    def step(tokens: Tensor) -> Tensor:
        if not kernels:
            with dispatch.intercept(note):
                with torch.autocast(tokens.device.type, dtype, enabled=dtype is not None):
                    loss = model(tokens)
                loss.backward()
            model.zero_grad()
        for kernel in kernels:
            kernel()
        return torch.ones((), device=mesh.device)

    return step
