"""One step of a `torch.optim` class on one tensor, with the optimizer's state kept outside it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.utils import FshardError, dispatch
from fshard.utils.elementwise import SIZE_QUERIES, base_name, is_elementwise, size_at

State = dict[str, Any]

_SHAPED = {"empty", "full", "ones", "zeros", "view", "reshape"}
_SHAPED |= {f"new_{name}" for name in ("empty", "full", "ones", "zeros")}
"""Functions that take a shape, and never mix or single out elements."""
_VIEWS = {"unsafe_view", "view_as_complex", "view_as_real"}


@dataclass(frozen=True)
class TorchClass:
    """An optimizer's class, and the keywords of its constructor."""

    cls: type[torch.optim.Optimizer]
    kwargs: Mapping[str, Any]

    def build(self, params: Sequence[Tensor]) -> torch.optim.Optimizer:
        return self.cls(params, **self.kwargs)

    @property
    def is_torchs(self) -> bool:
        """Those that we accept are known to be elementwise, and to ignore sizes."""
        return self.cls.__module__.startswith("torch.optim")

    def step(
        self,
        param: Tensor,
        grad: Tensor,
        state: State | None,
        rate: float | None,
        shape: torch.Size | None = None,
    ) -> State:
        """Updates `param` in place, and returns the new state. The first step has none.

        If `param` is a shard, `shape` is that of the full tensor.
        """
        held = param.detach().requires_grad_()
        held.grad = grad.clone()  # Some optimizers write to it.
        with contextlib.ExitStack() as stack:
            if not self.is_torchs and shape not in (None, param.shape):
                stack.enter_context(_FullSizes(self, param.shape, shape))
            optimizer = self.build([held])
            if rate is not None:
                optimizer.param_groups[0]["lr"] = rate
            if state is not None:
                optimizer.state[held] = dict(state)
            if not self.is_torchs:
                stack.enter_context(self.only_elementwise())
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


class _FullSizes(TorchFunctionMode):
    """Within, a shard reports the full tensor's size, and a tensor made at that size is a shard."""

    def __init__(self, owner: TorchClass, local: torch.Size, full: Any) -> None:
        super().__init__()
        self._owner, self._local, self._full = owner, local, full

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in SIZE_QUERIES and args[0].ndim:
            if args[0].shape != self._local:
                raise self._owner.refusal("its step reads the size of a reshaped shard")
            return size_at(self._full, func, args, kwargs)
        if getattr(func, "__name__", "") in _SHAPED:
            if args[(start := int(bool(args) and torch.is_tensor(args[0]))) :] == self._full:
                args = (*args[:start], self._local)
            args = [self._as_local(x) for x in args]
            kwargs = {name: self._as_local(x) for name, x in kwargs.items()}
        return func(*args, **kwargs)

    def _as_local(self, x: Any) -> Any:
        return self._local if isinstance(x, tuple | list) and tuple(x) == self._full else x


def assign(target: Tensor, value: Tensor | float) -> None:
    """Gives `target` the value, which is free if the optimizer wrote it there already."""
    if not isinstance(value, Tensor):
        target.fill_(value)
    elif value.device != target.device or not target.is_set_to(value):
        target.copy_(value)


def _is_elementwise(op: Any, args: Any, kwargs: Any) -> bool:
    name = base_name(op)
    if dispatch.is_random(op):
        return False
    if name.startswith(("foreach_", "fused_")):
        return name not in ("foreach_norm", "foreach_max", "foreach_powsum", "foreach_mm")
    only_scalars = not any(x.ndim for x in dispatch.tensors_in([args, list(kwargs.values())]))
    return only_scalars or is_elementwise(op, args) or name in _SHAPED | _VIEWS
