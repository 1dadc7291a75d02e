"""The styles of a transformers `tp_plan`, for modules that get this rank's block of their weights.

Gradients need no code: every collective has its adjoint, and a weight that all ranks of the axis
use gets the mean of their gradients.
"""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fshard.core.context import effect
from fshard.core.mesh import Mesh
from fshard.sharding import draws
from fshard.sharding.collectives import all_gather, psum
from fshard.sharding.marks import mark
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError
from fshard.utils.tensors import raw

_BLOCK = "fshard_block"
Forward = Callable[..., Any]
Wrapper = Callable[..., Any]
"""`wrapper(mesh, module, forward, *args, **kwargs)` runs in the place of a module's `forward`."""


def wrap(module: nn.Module, wrapper: Wrapper, mesh: Mesh) -> None:
    """Gives `module` a subclass. A method on the instance would be a cycle that holds weights."""
    cls = type(module)

    @functools.wraps(cls.forward)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(mesh, self, functools.partial(cls.forward, self), *args, **kwargs)

    # transformers looks up what a model may record, such as router logits, by its class's name.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    module.__class__ = type(cls.__name__, (cls,), {"forward": forward, **names})


def block_of(size: int, mesh: Mesh) -> tuple[int, int]:
    """Where this rank's block of a dim begins, and the length of a full block."""
    step = -(-size // mesh.size)
    return step * mesh.rank, step


def own_index(ids: Tensor, size: int, length: int, mesh: Mesh) -> tuple[Tensor, Tensor]:
    """`ids` into a dim of `size` as ids into this rank's `length` of it, and which lie elsewhere.

    Those become 0. One that no rank has stays out of range, and fails as it would without the axis.
    """
    start, _ = block_of(size, mesh)
    elsewhere = ((ids < start) | (ids >= start + length)) & (ids >= 0) & (ids < size)
    return (ids - start).masked_fill(elsewhere, 0), elsewhere


def own_columns(x: Tensor) -> Tensor | None:
    """This rank's block of `x`, if `x` is a layer's gathered output and has not been written."""
    block, version = vars(x).get(_BLOCK, (None, None))
    return block if block is not None and version == torch_compat.version(x) else None


def _gather_output(mesh: Mesh, module: Any, forward: Forward, x: Tensor) -> Tensor:
    block, (_, step) = forward(x), block_of(module.out_features, mesh)
    if step * mesh.size == module.out_features:
        y: Tensor = all_gather(block, mesh, dim=-1)
    else:
        padded = nn.functional.pad(block, (0, step - block.shape[-1]))
        y = all_gather(padded, mesh, dim=-1)[..., : module.out_features].contiguous()
    if y.requires_grad:
        vars(y)[_BLOCK] = block, torch_compat.version(y)
    return y


def _sum_output(mesh: Mesh, module: Any, forward: Forward, x: Tensor) -> Tensor:
    total: Tensor = psum(forward(x), mesh)
    return total


def _split_input(mesh: Mesh, module: Any, forward: Forward, x: Tensor) -> Tensor:
    return _sum_output(mesh, module, forward, x.narrow(-1, *block_of(module.in_features, mesh)))


def share_bias(mesh: Mesh, module: Any, forward: Forward, x: Tensor) -> Tensor:
    """A linear layer whose outputs will be summed over the ranks."""
    return nn.functional.linear(x, module.weight, module.bias / mesh.size)


def _look_up(mesh: Mesh, module: Any, forward: Forward, ids: Tensor) -> Tensor:
    ids, elsewhere = own_index(ids, module.num_embeddings, module.weight.shape[0], mesh)
    rows = forward(ids)
    total: Tensor = psum(rows.masked_fill(elsewhere.unsqueeze(-1), 0), mesh)
    return total


@dataclass(frozen=True)
class Style:
    dim: int
    """The dim of the weight that is split."""
    wrapper: Wrapper | None = None
    uneven: bool = False
    """Whether the blocks may differ in size."""


COLWISE, EMBEDDING = Style(0), Style(0, _look_up, uneven=True)
STYLES: dict[str, Style | None] = {
    "colwise": COLWISE,
    "rowwise": Style(1, _sum_output),
    "embedding_rowwise": EMBEDDING,
    **dict.fromkeys(["colwise_gather_output", "colwise_rep"], Style(0, _gather_output, True)),
    **dict.fromkeys(["rowwise_split_input", "rowwise_rep"], Style(1, _split_input)),
    # These only tell transformers where to sum gradients, or to unwrap its DTensors.
    **dict.fromkeys(
        ["replicate", "replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params"]
    ),
}


def in_step(mesh: Mesh, module: Any, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Checks that the ranks have one batch, and gives them one random stream.

    Otherwise they would sum activations of different inputs or masks, and notice nothing. The two
    checksums travel in one collective, so that the host waits once.
    """
    data = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and not x.requires_grad]
    stream = _checksum(torch.cat(draws.saved_states())).to(mesh.device, non_blocking=True)
    batch = sum((_checksum(x.to(mesh.device)) for x in data), torch.zeros_like(stream))
    rows = all_gather(torch.stack([batch, stream])[None], mesh)
    with torch_compat.no_transforms():
        effect(functools.partial(_compare, mesh.axes[0][0]), torch_compat.layers(rows)[-1])
    mark("in step", mesh, *data)
    return forward(*args, **kwargs)


def _checksum(x: Tensor) -> Tensor:
    weights = torch.arange(1, x.numel() + 1, device=x.device, dtype=torch.float64).sqrt()
    return (x.flatten().float().nan_to_num() * weights).sum()


def _compare(axis: str, rows: Tensor) -> None:
    """`rows` has each rank's two checksums, after any dims that `vmap` has added."""
    with torch_compat.no_transforms():
        batches, streams = rows.cpu().unbind(-1)
        if (batches != batches[..., :1]).any():
            raise FshardError(
                f'Ranks along the tensor axis "{axis}" gave the model different inputs, though '
                "each computes a part of the same layers. Give them one batch: choose it by the "
                'other axes, as with mesh["shard"].rank.'
            )
        if (streams != (first := streams.flatten()[0])).any():
            draws.seed(zlib.crc32(raw(first)))
