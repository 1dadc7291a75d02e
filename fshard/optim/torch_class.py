"""One step of a `torch.optim` class on one tensor, with the optimizer's state kept outside it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.utils import FshardError, dispatch

State = dict[str, Any]

_KEEP_PLACES = {
    *("alias", "clone", "copy", "detach", "empty_like", "fill", "full_like", "lift_fresh"),
    *("masked_fill", "ones_like", "to_copy", "where", "zero", "zeros_like"),
    *("new_empty", "new_full", "new_ones", "new_zeros", "unsafe_view", "view"),
    *("view_as_complex", "view_as_real"),
}
"""Operators that torch does not tag as pointwise, and that never mix or single out elements."""


@dataclass(frozen=True)
class TorchClass:
    """An optimizer's class, and the keywords of its constructor."""

    cls: type[torch.optim.Optimizer]
    kwargs: Mapping[str, Any]

    def build(self, params: Sequence[Tensor]) -> torch.optim.Optimizer:
        return self.cls(params, **self.kwargs)

    def step(self, param: Tensor, grad: Tensor, state: State | None, rate: float | None) -> State:
        """Updates `param` in place, and returns the new state. The first step has none."""
        held = param.detach().requires_grad_()
        held.grad = grad.clone()  # Some optimizers write to it.
        optimizer = self.build([held])
        if rate is not None:
            optimizer.param_groups[0]["lr"] = rate
        if state is not None:
            optimizer.state[held] = dict(state)
        known = self.cls.__module__.startswith("torch.optim")
        with contextlib.nullcontext() if known else self.only_elementwise():
            optimizer.step()
        assign(param, held.detach())
        return {name: x for name, x in optimizer.state[held].items() if x is not None}

    def only_elementwise(self) -> Any:
        """A context that refuses any operator whose result would depend on where a shard ends."""

        def checked(op: Any, args: Any, kwargs: Any) -> Any:
            if _is_elementwise(op, args, kwargs):
                return op(*args, **kwargs)
            if not dispatch.is_composite(op):
                raise self.refusal(f"its step runs {op}, which would see only one rank's shard")
            with self.only_elementwise():  # A plan runs below autograd, which would have done this.
                return op.decompose(*args, **kwargs)

        return dispatch.intercept(checked)

    def refusal(self, cause: str) -> FshardError:
        return FshardError(
            f"from_torch cannot run {self.cls.__name__} on shards: {cause}. Use an elementwise "
            "optimizer, or write this one as an optim.Optimizer, in which fshard.tree.norm and "
            "fshard.psum reduce over all shards."
        )


def assign(target: Tensor, value: Tensor | float) -> None:
    """Gives `target` the value, which is free if the optimizer wrote it there already."""
    if not isinstance(value, Tensor):
        target.fill_(value)
    elif value.device != target.device or not target.is_set_to(value):
        target.copy_(value)


def _is_elementwise(op: Any, args: Any, kwargs: Any) -> bool:
    name = op.__name__.partition(".")[0].strip("_")
    if dispatch.is_random(op):
        return False
    if name == "index_put":
        return all(x.dtype == torch.bool for x in args[1]) and not args[2].ndim
    if name.startswith(("foreach_", "fused_")):
        return name not in ("foreach_norm", "foreach_max", "foreach_powsum", "foreach_mm")
    only_scalars = not any(x.ndim for x in dispatch.tensors_in([args, list(kwargs.values())]))
    return only_scalars or torch.Tag.pointwise in op.tags or name in _KEEP_PLACES
