"""How each peer wraps a model: FSDP2, FSDP1, DDP, or a function of the user's.

torch's wrappers are imported when they are used, since that takes seconds.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fshard.core.mesh import Mesh, World
from fshard.testing.models import Loss, Objective, blocks_of
from fshard.testing.options import Options
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError, listing


class Wrapped(NamedTuple):
    """A peer's model. The runner supplies whatever else is left out here."""

    model: nn.Module
    optimizer: torch.optim.Optimizer | None = None
    step: Callable[[Any], Any] | None = None
    clip: Callable[[float], Tensor] | None = None
    objective: nn.Module | None = None
    """What to call on a batch for its loss, if the wrapper is around that and not the model."""
    may_reshard: bool = True


SetUp = Callable[[nn.Module, Loss, Mesh, Options], Wrapped]
Wrap = Callable[[nn.Module], Any]
"""The user's set-up. Returns the model, `(model, optimizer)` or `(model, optimizer, step)`."""

_grids: weakref.WeakKeyDictionary[World, Any] = weakref.WeakKeyDictionary()


class SetupError(FshardError):
    """A function of the user's returned what `compare` cannot use. Neither side is to blame."""


def users_own(wrap: Wrap, model: nn.Module, loss: Loss, mesh: Mesh, options: Options) -> Wrapped:
    made = wrap(model)
    parts = made if isinstance(made, tuple) else (made,)
    kinds: tuple[Any, ...] = nn.Module, torch.optim.Optimizer, Callable
    if not 1 <= len(parts) <= len(kinds) or not all(map(isinstance, parts, kinds)):
        raise SetupError(
            f"The peer returned {listing(type(x).__name__ for x in parts)}. Return the wrapped "
            "model, (model, optimizer) or (model, optimizer, step)."
        )
    if len(parts) > 1 and (given := sorted(options.changed().keys() & {"optimizer", "lr"})):
        raise SetupError(
            f"The peer returned an optimizer, which all sides follow. Leave out {listing(given)}."
        )
    return Wrapped(*parts)


def fsdp2(model: nn.Module, loss: Loss, mesh: Mesh, options: Options) -> Wrapped:
    from torch.distributed import fsdp

    blocks, reduce_dtype = _prepared_blocks(model, options), _reduce_dtype(model, options)
    offload = fsdp.OffloadPolicy()
    if options.offload:
        offload = fsdp.CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda")
    for unit in (*blocks, model):
        fsdp.fully_shard(
            unit,
            mesh=_device_mesh(mesh),
            reshard_after_forward=options.reshard,
            mp_policy=fsdp.MixedPrecisionPolicy(
                options.dtype, reduce_dtype, cast_forward_inputs=unit is model
            ),
            offload_policy=offload,
        )
    # FSDP2 is one unit ahead by itself. A unit told to prefetch itself prefetches nothing.
    units: list[Any] = [model, *blocks]
    for i, unit in enumerate(units if options.prefetch != 1 else ()):
        unit.set_modules_to_forward_prefetch(units[i + 1 :][: options.prefetch])
        earlier = (blocks[: i - 1] if i else blocks)[::-1]
        unit.set_modules_to_backward_prefetch(earlier[: options.prefetch] or [unit])
    return Wrapped(model, clip=_clipping(model), may_reshard=options.reshard)


def fsdp1(model: nn.Module, loss: Loss, mesh: Mesh, options: Options) -> Wrapped:
    from torch.distributed import fsdp
    from torch.distributed.fsdp.wrap import CustomPolicy

    blocks, grid, kinds = (
        _prepared_blocks(model, options),
        _device_mesh(mesh),
        fsdp.ShardingStrategy,
    )
    groups = grid.get_group("shard")
    strategy = kinds.FULL_SHARD if options.reshard else kinds.SHARD_GRAD_OP
    if grid.ndim == 2:
        groups = groups, grid.get_group("replicate")
        strategy = kinds.HYBRID_SHARD if options.reshard else torch_compat.hybrid_without_reshard
    wrapped = fsdp.FullyShardedDataParallel(
        model,
        process_group=groups,
        sharding_strategy=strategy,
        cpu_offload=fsdp.CPUOffload(offload_params=bool(options.offload)),
        auto_wrap_policy=CustomPolicy(lambda module: module in blocks),
        backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_PRE if options.prefetch else None,
        forward_prefetch=bool(options.prefetch),
        mixed_precision=fsdp.MixedPrecision(options.dtype, _reduce_dtype(model, options)),
        device_id=mesh.device,
        use_orig_params=True,
    )
    return Wrapped(wrapped, clip=wrapped.clip_grad_norm_, may_reshard=options.reshard)


def ddp(model: nn.Module, loss: Loss, mesh: Mesh, options: Options) -> Wrapped:
    _prepared_blocks(model, options)
    wrapper: Any = nn.parallel.DistributedDataParallel
    # Buffers stay per rank, as on every other side. torch 2.13 renames the switch.
    renamed = "forward_sync_buffers" in inspect.signature(wrapper).parameters
    switch = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    objective = wrapper(Objective(model, loss), find_unused_parameters=True, **switch)
    return Wrapped(model, clip=_clipping(model), objective=objective)


WRAPPERS: dict[str, SetUp] = {"fsdp2": fsdp2, "fsdp1": fsdp1, "ddp": ddp}
PEERS = (*WRAPPERS, "single")


def obstacle(peer: str, mesh: Mesh, options: Options) -> str | None:
    """Why that peer cannot run these options here."""
    if peer == "ddp" and options.dtype is not None:
        return "DDP has no public setting for the dtype of its parameters."
    if peer == "ddp" and options.offload:
        return "DDP has no offload."
    if peer in ("fsdp1", "fsdp2") and options.offload == "disk":
        return f"{peer.upper()} has no offload to disk."
    if peer == "fsdp1" and options.offload and mesh.device.type == "cpu":
        return "FSDP1's offload pins memory, which needs a GPU."
    if peer == "fsdp1" and options.prefetch > 1:
        return "FSDP1 prefetches one unit at most."
    return None


def _prepared_blocks(model: nn.Module, options: Options) -> list[Any]:
    """The units to shard, checkpointed and compiled as the options say."""
    blocks = list(blocks_of(model, options).values())
    if options.compile:
        torch.compiler.reset()  # Earlier peers would count towards its limit of recompiles.
    for block in blocks:
        if options.remat:
            vars(block)["forward"] = functools.partial(
                checkpoint, block.forward, use_reentrant=False
            )
        if options.compile:
            vars(block)["forward"] = torch.compile(
                block.forward, fullgraph=True, options={"fallback_random": True}
            )
    return blocks


def _reduce_dtype(model: nn.Module, options: Options) -> torch.dtype | None:
    if options.narrow_reduce or options.dtype is None:
        return options.dtype
    return next(x.dtype for x in model.parameters() if x.requires_grad)


def _clipping(model: nn.Module) -> Callable[[float], Tensor]:
    return lambda max_norm: nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def _device_mesh(mesh: Mesh) -> Any:
    """torch's form of `mesh`. It is kept, since each new one opens connections."""
    from torch.distributed.device_mesh import init_device_mesh

    if mesh.size == 1 or mesh.world not in _grids:
        names, sizes = zip(*(a for a in mesh.axes if a[0] == "shard" or a[1] > 1), strict=True)
        _grids[mesh.world] = init_device_mesh(mesh.device.type, sizes, mesh_dim_names=names)
    return _grids[mesh.world]


@contextlib.contextmanager
def default_group(mesh: Mesh) -> Iterator[None]:
    """torch's wrappers need a process group, even in a world of one."""
    if dist.is_initialized():
        yield
        return
    store = dist.HashStore()  # type: ignore[attr-defined]
    backend = "cpu:gloo,cuda:nccl" if mesh.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()
