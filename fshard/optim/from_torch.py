"""A `torch.optim` class as an optimizer of ours.

Such a class keeps its state inside itself, and expects whole tensors. So for each shard and step we
build a fresh instance, give it that shard's state, step it, and take the state out again.

That is right only if the class treats each element alone. `from_torch` therefore first tries it on
small tensors, whole and in part, which also shows what state it keeps.
"""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fshard.core.context import effect, recorder
from fshard.optim import base
from fshard.optim.base import Optimizer, OptimizerState
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.utils import dispatch
from fshard.utils.elementwise import SIZE_QUERIES, base_name, is_elementwise, size_at
from fshard.utils.errors import FshardError, listing
from fshard.utils.vectors import in_whole_vectors

TorchState = dict[str, Any]
"""What a torch optimizer keeps for one parameter, as in `optimizer.state[param]`."""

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
        state: TorchState | None,
        rate: float | None,
        shape: torch.Size | None = None,
    ) -> TorchState:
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
        _assign(param, held.detach())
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
            start = 1 if args and torch.is_tensor(args[0]) else 0
            if args[start:] == self._full:  # As in `x.new_zeros(4, 3)`.
                args = (*args[:start], self._local)
            args = [self._as_local(x) for x in args]
            kwargs = {name: self._as_local(x) for name, x in kwargs.items()}
        return func(*args, **kwargs)

    def _as_local(self, x: Any) -> Any:
        return self._local if isinstance(x, tuple | list) and tuple(x) == self._full else x


def _assign(target: Tensor, value: Tensor | float) -> None:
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


# Trying a `torch.optim` class on small tensors, to learn its state and whether shards will do.


_SHAPES = ((3,), (3, 3), (3, 3, 3), (3, 3, 3, 3))
_STEPS = 3


class StateOutline(NamedTuple):
    """What an optimizer keeps for each parameter."""

    moments: dict[str, torch.dtype]
    """The tensors of the parameter's shape."""
    scalars: dict[str, torch.dtype | type]
    """The 0-d tensors, and the Python numbers."""


def _probe_state(torch_class: TorchClass, dtype: torch.dtype) -> StateOutline:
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


def _check_elementwise(torch_class: TorchClass) -> None:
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


def _settings(optimizer: torch.optim.Optimizer) -> TorchState:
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


# The optimizer itself.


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
        An optimizer. Its moments have the class's own names, and `moments["scalars"]` holds the
        entries that are single numbers.

    Example:
        >>> rmsprop = fshard.optim.from_torch(torch.optim.RMSprop, lr=1e-3, momentum=0.9)
        >>> new_params, moments = rmsprop.step(params, grads, rmsprop.init(params))
    """
    _check_class(cls, kwargs)
    lr: Any = kwargs.get("lr")
    varies = callable(lr) or isinstance(lr, Tensor)
    torch_class = TorchClass(cls, kwargs | {"lr": 1e-3} if varies else kwargs)
    _check_elementwise(torch_class)
    outline = _probe_state(torch_class, torch.float32)
    names = list(outline.moments)

    def init(params: Tree) -> OptimizerState:
        base.initial(params, [])
        found = functools.cache(lambda dtype: _probe_state(torch_class, dtype).moments)

        def zeros(name: str) -> Tree:
            return pytree.map_leaves(lambda x: base.zero_moment(x, found(x.dtype)[name]), params)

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
    leaf = tensors[-2 - len(outline.moments) :]
    shared = tensors[len(after) : -len(leaf)]

    def update(*columns: Sequence[Tensor]) -> None:
        for row in zip(*columns, strict=True):
            # A class may treat vectors otherwise than matrices, so a flat part gets its dims back.
            parts = [x[(None,) * (len(shape) - x.ndim)] for x in row]
            new = _stepped(torch_class, outline, varies, [*shared, *parts], shape)
            own = [] if torch_class.is_torchs else [k for k in after if float(new[k]) != after[k]]
            if own:
                cause = f"its state {listing(own)} varies with a parameter's shape"
                raise torch_class.refusal(cause)

    columns = [[x] for x in leaf]
    if shape:
        in_whole_vectors(update, *columns)
    else:
        update(*columns)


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
        _assign(x, new[name])
    return new


def _advance(torch_class: TorchClass, outline: StateOutline, varies: bool, *shared: Tensor) -> None:
    dtypes = (torch.float32, torch.float32, *outline.moments.values())
    empty = [torch.empty(0, dtype=dtype, device="cpu") for dtype in dtypes]
    new = _stepped(torch_class, outline, varies, [*shared, *empty])
    for name, x in zip(outline.scalars, shared[2:], strict=True):
        _assign(x, new[name])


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
