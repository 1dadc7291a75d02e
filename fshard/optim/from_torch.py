"""A `torch.optim` class as an optimizer of ours."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fshard.core import effect
from fshard.optim import base, torch_probe
from fshard.optim.base import Optimizer, OptimizerState
from fshard.optim.torch_class import TorchClass, assign
from fshard.optim.torch_probe import StateOutline
from fshard.sharding import Tree, pytree
from fshard.utils import FshardError, listing

_SCALARS = "scalars"
_DTYPES: dict[Any, Any] = {int: torch.int64, float: torch.float64, bool: torch.bool}
_REFUSED = {
    "LBFGS": "it searches along all parameters at once. Write it with fshard.tree.vdot",
    "Muon": "it works on whole matrices. Use optim.muon, which has the same keywords",
    "SparseAdam": "it needs sparse gradients, and those of shards are dense. Use torch.optim.Adam",
}


def from_torch(cls: type[torch.optim.Optimizer], **kwargs: Any) -> Optimizer:
    """Runs an elementwise `torch.optim.Optimizer` class on each rank's shards.

    A class that would be wrong there, such as Adafactor, is refused. Under `jit` its own Python
    runs on every call. Its step cannot be differentiated.

    Args:
        cls: The class, from torch or elsewhere.
        kwargs: The keywords of its constructor. `lr` may be anything that `adamw` takes.

    Returns:
        An optimizer. Its state has the class's own names, and `state["scalars"]` holds the
        entries that are single numbers.

    Example:
        >>> rmsprop = fshard.optim.from_torch(torch.optim.RMSprop, lr=1e-3, momentum=0.9)
        >>> new_params, state = rmsprop.step(params, grads, rmsprop.init(params))
    """
    _check_class(cls, kwargs)
    lr: Any = kwargs.get("lr")
    varies = callable(lr) or isinstance(lr, Tensor)
    torch_class = TorchClass(cls, kwargs | {"lr": 1e-3} if varies else kwargs)
    torch_probe.check(torch_class)
    outline = torch_probe.outline(torch_class, torch.float32)
    names = list(outline.moments)

    def init(params: Tree) -> OptimizerState:
        base.initial(params, [])
        found = functools.cache(lambda dtype: torch_probe.outline(torch_class, dtype).moments)

        def zeros(name: str) -> Tree:
            return pytree.map_leaves(lambda x: base.zeros(x, found(x.dtype)[name]), params)

        scalars = {name: _on_host(0, kind) for name, kind in outline.scalars.items()}
        return {"step": _on_host(0), _SCALARS: scalars, **{name: zeros(name) for name in names}}

    def step(params: Tree, grads: Tree, moments: OptimizerState) -> tuple[Tree, OptimizerState]:
        if not isinstance(moments, dict) or set(moments.get(_SCALARS, "?")) != set(outline.scalars):
            raise base.wrong_moments()
        rest = {name: x for name, x in moments.items() if name != _SCALARS}
        rows, structure = base.aligned(params, grads, rest, names, "any")
        rate = base.lr_at(lr, moments["step"]) if varies else 0
        if base.is_differentiated(rate):
            _refuse_derivative(cls)
        given = [moments["step"], rate if isinstance(rate, Tensor) else _on_host(rate)]
        scalars = [moments[_SCALARS][name].cpu() for name in outline.scalars]
        shared = [*(x.detach().cpu() for x in given), *scalars]
        # They are alike for all parameters, so one that has no elements takes them a step on.
        after = [x.clone() for x in scalars]
        advance = functools.partial(_advance, torch_class, outline, varies)
        effect(advance, *shared[:2], *after, writes=range(2, len(shared)))
        shapes = (row[0].shape for row in rows)

        def kernel(p: Tensor, g: Tensor, ms: Sequence[Tensor], *_: Any) -> None:
            update = functools.partial(_update, torch_class, outline, varies, next(shapes))
            read = [*after, *shared, g]
            effect(update, *read, p, *ms, writes=range(len(read), len(read) + 1 + len(ms)))

        params, rest = base.as_trees(base.in_place(kernel, rows, None, None), structure, names)
        kept = dict(zip(outline.scalars, after, strict=True))
        return params, {"step": moments["step"] + 1, _SCALARS: kept, **rest}

    return Optimizer(init, step)


def _update(
    torch_class: TorchClass,
    outline: StateOutline,
    varies: bool,
    shape: torch.Size,
    *tensors: Tensor,
) -> None:
    """Takes the scalars as they should be afterwards, and then what `_stepped` takes."""
    after = dict(zip(outline.scalars, tensors, strict=False))
    new = _stepped(torch_class, outline, varies, tensors[len(after) :], shape)
    if not torch_class.is_torchs and (own := [k for k, x in after.items() if float(new[k]) != x]):
        raise torch_class.refusal(f"its state {listing(own)} varies with a parameter's shape")


def _stepped(
    torch_class: TorchClass,
    outline: StateOutline,
    varies: bool,
    tensors: Sequence[Tensor],
    shape: torch.Size | None = None,
) -> dict[str, Any]:
    """Takes the step count, rate and scalars, then a gradient, its parameter and its moments."""
    count, rate, *scalars = tensors[: 2 + len(outline.scalars)]
    grad, param, *moments = tensors[2 + len(scalars) :]
    place = param.device if torch_class.kwargs.get("fused") else "cpu"
    state: dict[str, Any] = dict(zip(outline.moments, moments, strict=True))
    for (name, kind), x in zip(outline.scalars.items(), scalars, strict=True):
        state[name] = x.item() if kind in _DTYPES else x.to(place, copy=True)
    new = torch_class.step(
        param, grad, state if count else None, float(rate) if varies else None, shape
    )
    if changed := (new.keys() ^ state.keys()) or [
        name for name in outline.moments if new[name].shape != param.shape
    ]:
        raise torch_class.refusal(f"its state {listing(changed)} varies with shapes or steps")
    for name, x in zip(outline.moments, moments, strict=True):
        assign(x, new[name])
    return new


def _advance(torch_class: TorchClass, outline: StateOutline, varies: bool, *shared: Tensor) -> None:
    dtypes = (torch.float32, torch.float32, *outline.moments.values())
    empty = [torch.empty(0, dtype=dtype, device="cpu") for dtype in dtypes]
    new = _stepped(torch_class, outline, varies, [*shared, *empty])
    for name, x in zip(outline.scalars, shared[2:], strict=True):
        assign(x, new[name])


def _on_host(value: float, kind: Any = float) -> Tensor:
    """torch reads these numbers for every parameter. On a GPU, each read would wait."""
    return torch.full((), value, dtype=_DTYPES.get(kind, kind), device="cpu")


def _check_class(cls: Any, kwargs: dict[str, Any]) -> None:
    if not isinstance(cls, type) or not issubclass(cls, torch.optim.Optimizer):
        raise FshardError(
            f"from_torch takes a subclass of torch.optim.Optimizer, not a {type(cls).__name__}. "
            "Pass the class and its keywords: from_torch(torch.optim.RMSprop, lr=1e-3)."
        )
    for name, cause in _REFUSED.items():
        if issubclass(cls, getattr(torch.optim, name)):
            raise FshardError(f"from_torch cannot run {cls.__name__} on shards: {cause}.")
    if kwargs.get("differentiable"):
        _refuse_derivative(cls)
    if kwargs.get("capturable"):
        raise FshardError("from_torch captures no CUDA graph. Leave out `capturable`.")


def _refuse_derivative(cls: type) -> NoReturn:
    raise FshardError(
        f"A step of from_torch({cls.__name__}) cannot be differentiated or batched. Use optim.sgd "
        "or optim.adamw there, or write it as an optim.Optimizer with fshard.tree.map."
    )
