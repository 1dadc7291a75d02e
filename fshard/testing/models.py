"""Building the same model for every side and rank, and finding its blocks."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.comm_op import FingerprintLike
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.agreement.failure import all_or_none
from fshard.interop.nn.recompute import outermost
from fshard.sharding.pytree import Tree
from fshard.testing.batches import moved
from fshard.testing.options import Options
from fshard.testing.sync import from_each_rank, seeded_globally
from fshard.transforms.cast import cast
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, dtype_name, leaf

Loss = Callable[[Any, Tree], Tensor]
Watch = Callable[[nn.Module], contextlib.AbstractContextManager[Any]]
"""Gives a context in which a model's calls are observed."""

_PARALLEL = {"DistributedDataParallel", "DTensor", "FSDPModule", "FullyShardedDataParallel"}
_SAME_MODEL = "Make make_model build the same model each time; its weights alone may vary."


class Builder:
    """Makes models that all hold the weights and buffers of rank 0's first."""

    def __init__(self, make_model: Callable[[], nn.Module], mesh: Mesh, options: Options) -> None:
        self._make, self._mesh, self._seed = make_model, mesh, options.seed
        with all_or_none(mesh, "building the model"):
            self._first = self._build()
            if not any(x.requires_grad for x in self._first.parameters()):
                raise FshardError("The model has no parameter to train. Unfreeze one.")
            if not blocks_of(self._first, options) and options.remat:
                raise FshardError("remat needs blocks, and none were found. Name them in `blocks`.")
            state = {} if mesh.rank else moved(_state(self._first), "cpu")
        agree(mesh, _outline(self._first), _SAME_MODEL)
        self.state: dict[str, Tensor] = from_each_rank(mesh, "the weights", state)[0]

    def __call__(self) -> nn.Module:
        with all_or_none(self._mesh, "building the model again"):
            model = self._build()
            if set(map(id, model.parameters())) & set(map(id, self._first.parameters())):
                model = copy.deepcopy(model)  # It is the caller's own.
            if changed := set(_outline(model)) ^ set(_outline(self._first)):
                raise FshardError(f"Two builds differ in {min(changed)[0]}. {_SAME_MODEL}")
            for name, x in _state(model).items():
                x.detach().copy_(self.state[name])
        return model.to(self._mesh.device)

    def _build(self) -> nn.Module:
        if isinstance(self._make, nn.Module) or not callable(self._make):
            raise FshardError("make_model must be a function. Pass `lambda: model`, or a class.")
        with seeded_globally(self._mesh, self._seed):
            model = self._make()
        if not isinstance(model, nn.Module):
            raise FshardError(f"make_model returned a {type(model).__name__}. Return an nn.Module.")
        if wrapper := _wrapper_in(model):
            raise FshardError(
                f"make_model returned a model that is already wrapped: it holds {wrapper}. Return "
                "the plain model, and pass the function that wraps it as the peer."
            )
        return model


def _wrapper_in(model: nn.Module) -> str | None:
    """By name, since importing the classes takes seconds."""
    classes = {cls for x in (*model.modules(), *model.parameters()) for cls in type(x).__mro__}
    return min(_PARALLEL & {cls.__name__ for cls in classes}, default=None)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Each module by the name that it had before any wrapper was put around it or its parents."""
    return dict(_walk(model, "", set()))


def named_parameters(model: nn.Module) -> dict[str, Any]:
    return _named(model, 0)


def named_buffers(model: nn.Module) -> dict[str, Any]:
    return _named(model, 1)


def _named(model: nn.Module, table: int) -> dict[str, Any]:
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, module in _walk(model, "", set()):
        for name, x in torch_compat.module_tables(module)[table].items():
            if x is not None:
                found.setdefault(id(x), (f"{prefix}.{name}".lstrip("."), x))
    return dict(found.values())


def _walk(module: nn.Module, path: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """A wrapper comes just before what it wraps, under the same name."""
    seen.add(id(module))
    yield path, module
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    for name, child in module.named_children():
        if id(child) not in seen:
            wrapped = is_ddp or name in torch_compat.WRAPPED_CHILDREN
            yield from _walk(child, path if wrapped else f"{path}.{name}".lstrip("."), seen)


def _state(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _outline(model: nn.Module) -> list[FingerprintLike]:
    """What copying weights cannot make equal: their shapes, and the numbers kept beside them."""
    fingerprints: list[FingerprintLike] = [
        (
            leaf(name),
            f"{tuple(x.shape)} {dtype_name(x.dtype)}{' trained' if x.requires_grad else ''}",
        )
        for name, x in _state(model).items()
    ]
    for prefix, module in model.named_modules():
        for name, x in vars(module).items():
            if isinstance(x, float | Tensor):
                text = repr(x) if isinstance(x, float) else f"a tensor with sum {x.sum().item()}"
                fingerprints.append((f'the attribute "{f"{prefix}.{name}".lstrip(".")}"', text))
    return fingerprints


def blocks_of(model: nn.Module, options: Options) -> dict[str, nn.Module]:
    """The modules that a peer shards one by one, and that `remat` recomputes.

    Unless their classes are given, they are the members of the outermost ModuleLists, or else
    Sequentials. One that shares a weight with the rest of the model is left to the root.
    """
    if options.blocks is not None:
        found = _outermost(model, [m for m in model.modules() if isinstance(m, options.blocks)])
        if options.blocks and not found:
            raise FshardError(
                f"blocks is {options.blocks!r}, but no submodule with weights is one. "
                "Name the classes of the model's layers."
            )
    else:
        found = _members(model, nn.ModuleList) or _members(model, nn.Sequential)
    everywhere = _uses(model)
    return {name: x for name, x in found.items() if _uses(x).items() <= everywhere.items()}


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(x) for _, x in module.named_parameters(remove_duplicate=False))


def _members(model: nn.Module, container: type[nn.Module]) -> dict[str, nn.Module]:
    members = [m for x in model.modules() if isinstance(x, container) for m in x.children()]
    return _outermost(model, [m for m in members if type(m).forward is not nn.Module.forward])


def _outermost(model: nn.Module, chosen: list[nn.Module]) -> dict[str, nn.Module]:
    return outermost(model, lambda part: part is not model and part in chosen and bool(_uses(part)))


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


class Objective(nn.Module):
    """The loss as a module around the model, so that it may read weights and call twice."""

    def __init__(self, model: nn.Module, loss: Loss, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.model = model
        self.loss: Loss = functools.partial(loss)  # A loss that is a module is not our child.
        self.dtype = dtype

    def forward(self, batch: Tree) -> Tensor:
        return self.loss(_Narrow(self.model, self.dtype) if self.dtype else self.model, batch)


class _Narrow:
    """A model that casts its floating inputs, as the root of an FSDP does."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self._model = model
        self._call = cast(lambda args, kwargs: model(*args, **kwargs), dtype, argnums=(0, 1))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)
