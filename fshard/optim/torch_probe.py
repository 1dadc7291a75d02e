"""Trying a `torch.optim` class on small tensors, to learn its state and whether shards will do."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fshard.core import recorder
from fshard.optim.torch_class import State, TorchClass
from fshard.utils import FshardError, listing

_SHAPES = ((3,), (3, 3), (3, 3, 3), (3, 3, 3, 3))
_STEPS = 3


class StateOutline(NamedTuple):
    """What an optimizer keeps for each parameter."""

    moments: dict[str, torch.dtype]
    """The tensors of the parameter's shape."""
    scalars: dict[str, torch.dtype | type]
    """The 0-d tensors, and the Python numbers."""


def outline(torch_class: TorchClass, dtype: torch.dtype) -> StateOutline:
    """The state for a parameter of `dtype`."""
    with _trying(torch_class):
        param, grad = _drawn(_SHAPES[1], dtype)[:2]
        state = torch_class.step(param, grad, None, None)
    found = StateOutline({}, {})
    for name, x in state.items():
        if isinstance(x, Tensor) and x.shape in (param.shape, ()):
            (found.moments if x.ndim else found.scalars)[name] = x.dtype
        elif type(x) in (int, float, bool):
            found.scalars[name] = type(x)
        else:
            cause = f"its state {name!r} is neither a scalar nor shaped like the parameter"
            raise torch_class.refusal(cause)
    return found


def check(torch_class: TorchClass) -> None:
    """Raises unless steps on the parts of tensors give what the class gives on whole ones."""
    with _trying(torch_class):
        drawn = [_drawn(shape, torch.float32) for shape in _SHAPES]
        params = [first.clone().requires_grad_() for first, *_ in drawn]
        optimizer = torch_class.build(params)
        before = _settings(optimizer)
        for step in range(_STEPS):
            for param, (_, *grads) in zip(params, drawn, strict=True):
                param.grad = grads[step].clone()
            with torch_class.only_elementwise():
                optimizer.step()
        if changed := [name for name, x in _settings(optimizer).items() if x != before.get(name)]:
            raise torch_class.refusal(f"it keeps {listing(changed)} outside its `state`")
        for param, (first, *grads) in zip(params, drawn, strict=True):
            corner = (slice(1, None),) * param.ndim
            part, state = first[corner].clone(), None
            for grad in grads:
                state = torch_class.step(part, grad[corner].contiguous(), state, None)
            whole, start = param.detach()[corner], first[corner]
            if not torch.allclose(part - start, whole - start, rtol=1e-3, atol=1e-9):
                raise torch_class.refusal("its update depends on a parameter's shape, or on others")


def _drawn(shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
    """A parameter, so small that rounding hides no update, and then its gradients."""
    count = (1 + _STEPS) * math.prod(shape)
    first, *grads = torch.arange(1.0, 1 + count, device="cpu").sin().view(-1, *shape)
    return [x.to(dtype, copy=True) for x in (first / 1000, *grads)]


def _settings(optimizer: torch.optim.Optimizer) -> State:
    def plain(x: Any) -> Any:
        return x.tolist() if isinstance(x, Tensor) else x

    found = vars(optimizer) | optimizer.param_groups[0]
    return {name: plain(x) for name, x in found.items() if isinstance(x, int | float | Tensor)}


@contextlib.contextmanager
def _trying(torch_class: TorchClass) -> Iterator[None]:
    if recorder.get() is not None:
        raise FshardError(
            "from_torch and its init try the class on real tensors, which jit cannot record. "
            "Call them before the step, and only the optimizer's step within it."
        )
    try:
        yield
    except FshardError:
        raise
    except Exception as error:
        raise FshardError(
            f"from_torch tried {torch_class.cls.__name__} on small CPU tensors, and it raised "
            f"{type(error).__name__}: {str(error).rstrip('.')}. Pass keywords that it takes, and a "
            "class whose step() needs only dense gradients."
        ) from error
