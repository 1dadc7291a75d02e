"""`remat` for the blocks of a module."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fshard.core.context import recorder
from fshard.interop.nn import state
from fshard.interop.nn.run import Buffers, Tensors, run
from fshard.interop.nn.template import ModuleTemplate
from fshard.transforms.remat import remat
from fshard.utils.errors import FshardError, listing


class RecomputedForward:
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
            return _recomputed(block, args, kwargs)
        finally:
            vars(block)["forward"] = self


def _recomputed(block: nn.Module, args: Any, kwargs: Any) -> Any:
    if recorder.get() is not None or not torch.is_grad_enabled():
        return remat(block.forward)(*args, **kwargs)
    weights, buffers = dict(block.named_parameters()), dict(block.named_buffers())
    template, first = ModuleTemplate(block, weights | buffers), [block]

    def forward(weights: Tensors, buffers: Buffers, *args: Any, **kwargs: Any) -> Any:
        result = run(template, weights, buffers, lambda twin: twin.forward(*args, **kwargs))
        if first:
            for change in result.changes:
                change.repeat(first[0])
            first.clear()
        return result.output, {
            k: x
            for k, x in result.changed.items()
            if k in buffers and x is not state.Lost.STRUCTURE
        }

    forward.__name__ = type(block).__name__
    output, changed = remat(forward)(weights, buffers, *args, **kwargs)
    for name, value in changed.items():
        state.restore(block, name, value)
    return output


def block_names(module: nn.Module, classes: tuple[type[nn.Module], ...]) -> tuple[str, ...]:
    for cls in classes:
        if not isinstance(cls, type) or not any(isinstance(m, cls) for m in module.modules()):
            present = listing(sorted({type(m).__name__ for m in module.modules()}), 20)
            raise FshardError(
                f"remat lists {cls!r}, which is not the class of any submodule. "
                f"List some of these classes: {present}."
            )
    return tuple(outermost(module, lambda part: isinstance(part, classes)))


def outermost(module: nn.Module, chosen: Callable[[nn.Module], bool]) -> dict[str, nn.Module]:
    """The `chosen` submodules that lie within no other chosen one, by name."""
    found: dict[str, nn.Module] = {}
    for name, part in module.named_modules():
        if chosen(part) and not any(not outer or name.startswith(f"{outer}.") for outer in found):
            found[name] = part
    return found
