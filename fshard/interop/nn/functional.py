"""`from_module`: an `nn.Module` as a pure function and its trees."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core import recorder
from fshard.interop.nn.template import ModuleTemplate
from fshard.sharding import Sharded
from fshard.transforms.remat import remat as rematerialize
from fshard.utils import FshardError, listing, torch_compat

Tensors = dict[str, Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class Apply:
    """A module as a pure function of its weights, its buffers and its own arguments."""

    _template: ModuleTemplate
    _shapes: Mapping[str, torch.Size]
    _buffers: Mapping[str, None]
    _blocks: tuple[str, ...]
    _method: str = "__call__"

    def __call__(
        self, weights: Tensors, buffers: Tensors, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tensors]:
        _check("weights", weights, self._shapes, "Pass params | frozen as the first argument.")
        _check("buffers", buffers, self._buffers, "Pass buffers | changed as the second argument.")
        _check_no_meta({**weights, **buffers})

        def call(module: nn.Module) -> Any:
            for block in map(module.get_submodule, self._blocks):
                vars(block)["forward"] = _RecomputedForward(block)
            return getattr(module, self._method)(*args, **kwargs)

        return _run(self._template, weights, buffers, call)

    def method(self, name: str) -> "Apply":
        """The same for another of the module's methods, such as `generate`."""
        return dataclasses.replace(self, _method=name)


def from_module(
    module: nn.Module, *, remat: type[nn.Module] | Iterable[type[nn.Module]] = ()
) -> tuple[Apply, Tensors, Tensors, Tensors]:
    """Turns a module into a pure function and its trees.

    Train or eval mode is fixed now, the module is left as it is, and `apply` keeps none of its
    tensors alive.

    Args:
        module: The module.
        remat: The classes of blocks to recompute in backward.

    Returns:
        `apply, params, frozen, buffers`. Each tree is a dict by name, in which a tied weight has
        one name. `apply(params | frozen, buffers, *args, **kwargs)` returns the module's output and
        the buffers that the call updated.

    Example:
        >>> apply, weights, frozen, buffers = fshard.from_module(torch.nn.Linear(4, 2))
        >>> output, changed = apply(weights | frozen, buffers, torch.ones(4))
    """
    if not isinstance(module, nn.Module):
        raise FshardError(f"from_module takes an nn.Module, not a {type(module).__name__}.")
    weights, buffers = dict(module.named_parameters()), dict(module.named_buffers())
    if lazy := [name for name, x in (weights | buffers).items() if nn.parameter.is_lazy(x)]:
        raise FshardError(f"{listing(lazy)} have no shape yet. Call the module once first.")
    blocks = _outermost(module, (remat,) if isinstance(remat, type) else tuple(remat))
    shapes = {name: x.shape for name, x in weights.items()}
    apply = Apply(ModuleTemplate(module, weights | buffers), shapes, dict.fromkeys(buffers), blocks)
    params = {name: x.detach() for name, x in weights.items() if x.requires_grad}
    frozen = {name: x.detach() for name, x in weights.items() if not x.requires_grad}
    return apply, params, frozen, {name: x.detach() for name, x in buffers.items()}


def _run(
    template: ModuleTemplate, weights: Tensors, buffers: Tensors, call: Callable[[nn.Module], Any]
) -> tuple[Any, Tensors]:
    """`call` on a module built from copies of the buffers, and those that it changed."""
    with torch.inference_mode(False), torch.set_grad_enabled(torch.is_grad_enabled()):
        copies = {name: x.clone() for name, x in buffers.items()}
    versions = {name: torch_compat.version(x) for name, x in copies.items()}
    module = template.build(weights | copies)
    _widen_norms(module)
    output = call(module)
    changed = {}
    for name, copy in copies.items():
        now = getattr(*_owner(module, name))
        written = torch_compat.version(copy) != versions[name]
        if now is not copy or written or _differs(copy, buffers[name]):
            changed[name] = now
    return output, changed


def _differs(copy: Tensor, original: Tensor) -> bool:
    """Catches the writes that batch norm does not declare."""
    a, b = torch_compat.layers(copy)[-1], torch_compat.layers(original)[-1]
    if (active := recorder.get()) is not None:
        return active.wrote(a)
    if a.is_meta or not a.is_floating_point():
        return False
    with torch_compat.no_transforms():
        return not torch.allclose(a, b, 0, 0, equal_nan=True)


def _widen_norms(module: nn.Module) -> None:
    """Batch norm takes narrow inputs, but needs its weights in the dtype of its statistics."""
    for part in module.modules():
        weights, buffers, _ = torch_compat.module_tables(part)
        if (mean := buffers.get("running_mean")) is not None:
            for name in weights.keys() & {"weight", "bias"}:
                if weights[name] is not None:
                    weights[name] = weights[name].to(mean.dtype)


class _RecomputedForward:
    """Stands in for a block's `forward`. Recomputation rebuilds the block as it was at the call."""

    def __init__(self, block: nn.Module) -> None:
        self._block = weakref.ref(block)
        self._own = vars(block).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block()
        assert block is not None
        del vars(block)["forward"]
        if self._own is not None:
            vars(block)["forward"] = self._own
        try:
            return self._recomputed(block, args, kwargs)
        finally:
            vars(block)["forward"] = self

    def _recomputed(self, block: nn.Module, args: Any, kwargs: Any) -> Any:
        if recorder.get() is not None or not torch.is_grad_enabled():
            return rematerialize(block.forward)(*args, **kwargs)
        weights, buffers = dict(block.named_parameters()), dict(block.named_buffers())
        template, first = ModuleTemplate(block, weights | buffers), [block]

        def forward(weights: Tensors, buffers: Tensors, *args: Any, **kwargs: Any) -> Any:
            def call(twin: nn.Module) -> Any:
                output = twin.forward(*args, **kwargs)
                if first:
                    _adopt_attributes(first.pop(), twin)
                return output

            return _run(template, weights, buffers, call)

        forward.__name__ = type(block).__name__
        output, changed = rematerialize(forward)(weights, buffers, *args, **kwargs)
        for name, value in changed.items():
            setattr(*_owner(block, name), value)
        return output


def _adopt_attributes(block: nn.Module, twin: nn.Module) -> None:
    """Gives `block` the plain attributes that its twin's forward has set."""
    for ours, theirs in zip(block.modules(), twin.modules(), strict=True):
        tables = set(map(id, torch_compat.module_tables(theirs)))
        vars(ours).update((name, x) for name, x in vars(theirs).items() if id(x) not in tables)


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    owner, _, own_name = name.rpartition(".")
    return module.get_submodule(owner), own_name


def _outermost(module: nn.Module, classes: tuple[type[nn.Module], ...]) -> tuple[str, ...]:
    for cls in classes:
        if not isinstance(cls, type) or not any(isinstance(m, cls) for m in module.modules()):
            present = listing(sorted({type(m).__name__ for m in module.modules()}), 20)
            raise FshardError(
                f"remat lists {cls!r}, which is not the class of any submodule. "
                f"List some of these classes: {present}."
            )
    names: list[str] = []
    for name, part in module.named_modules():
        inside = names and (not names[-1] or name.startswith(f"{names[-1]}."))
        if isinstance(part, classes) and not inside:
            names.append(name)
    return tuple(names)


def _check_no_meta(tensors: Tensors) -> None:
    """Some kernels take a meta tensor beside real ones, and return uninitialised memory."""
    blank = [name for name, x in tensors.items() if x.is_meta]
    if 0 < len(blank) < len(tensors):
        raise FshardError(
            f'apply got "{blank[0]}" on the meta device, with no values. Build the module with '
            "fshard.meta_module, which keeps its buffers, and give every weight values."
        )


def _check(what: str, given: Any, expected: Mapping[str, Any], remedy: str) -> None:
    if not isinstance(given, Mapping):
        raise FshardError(f"apply got a {type(given).__name__} for its {what}. {remedy}")
    if missing := [name for name in expected if name not in given]:
        raise FshardError(f"apply's {what} lack {listing(missing)}. {remedy}")
    if extra := [name for name in given if name not in expected]:
        raise FshardError(f"The module has no {what} called {listing(extra)}. {remedy}")
    for name, x in given.items():
        if isinstance(x, Sharded):
            raise FshardError(f'apply got "{name}" as a Sharded. Call it inside fshard.fsdp.')
        if expected[name] is not None and x.shape != expected[name]:
            raise FshardError(
                f'apply got "{name}" with shape {tuple(x.shape)}. '
                f"Pass the full tensor, of shape {tuple(expected[name])}."
            )
