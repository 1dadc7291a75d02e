"""Dropout along a tensor axis: the same mask on replicated activations, and another on each block.

The ranks of a line share one random stream, which `in_step` sees to as the model begins.
Activations are split from a column-wise layer to the next row-wise one, and for that stretch each
rank has a stream of its own. Other layers in it, such as a second column-wise one with an adapter,
take a replicated input, and go back to the shared stream while they run.
"""

import functools
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from fshard.core.context import set_context_var
from fshard.core.mesh import Mesh
from fshard.interop.hf.parallel.tensor import COLWISE, Forward, Style, wrap
from fshard.sharding import draws


class _Streams:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.shared: list[Tensor] | None = None
        """The shared stream's state, while this rank draws from its own."""

    def use(self, *, own: bool) -> None:
        if own and self.shared is None:
            key = draws.new_key(self._mesh.rank)
            self.shared = draws.saved_states()
            draws.seed(key)
        elif not own and self.shared is not None:
            draws.restore(self.shared)
            self.shared = None


_streams: ContextVar[_Streams | None] = ContextVar("fshard.streams", default=None)


def split_draws(model: nn.Module, styles: Mapping[str, Style], mesh: Mesh) -> None:
    """Switches streams in each module that has both a split layer and some dropout."""
    inner = [path for path, style in styles.items() if style is COLWISE or style.dim == 1]
    for path in dict.fromkeys(path.rpartition(".")[0] for path in inner):
        if not _has_dropout(owner := model.get_submodule(path)):
            continue
        wrap(owner, _with_streams, mesh)
        for name, layer in owner.named_children():
            style = styles.get(f"{path}.{name}".lstrip("."))
            if style is COLWISE or (style and style.dim == 1):
                wrap(layer, functools.partial(_layer, style is not COLWISE, style is COLWISE), mesh)
            elif any(x.ndim > 1 for x in layer.parameters()):
                wrap(layer, functools.partial(_layer, False, None), mesh)


def own_draws(module: nn.Module, mesh: Mesh) -> None:
    """For a module that each rank runs on other tokens, or with other experts."""
    if _has_dropout(module):
        wrap(module, functools.partial(_layer, True, False), mesh)
        wrap(module, _with_streams, mesh)


def _has_dropout(module: nn.Module) -> bool:
    """To switch streams takes time, and parts a compiled plan, so most models are spared it."""
    rates = (
        rate
        for part in module.modules()
        for name, rate in vars(part).items()
        if "drop" in name or (name == "p" and "Drop" in type(part).__name__)
    )
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _with_streams(
    mesh: Mesh, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    streams = _Streams(mesh)
    try:
        with set_context_var(_streams, streams if module.training else None):
            return forward(*args, **kwargs)
    finally:
        streams.use(own=False)


def _layer(
    takes_block: bool,
    gives_block: bool | None,
    mesh: Mesh,
    module: nn.Module,
    forward: Forward,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """With `gives_block` as `None`, the stream is afterwards the one that it was before."""
    if (streams := _streams.get()) is None:
        return forward(*args, **kwargs)
    was_own = streams.shared is not None
    streams.use(own=takes_block)
    result = forward(*args, **kwargs)
    streams.use(own=was_own if gives_block is None else gives_block)
    return result
