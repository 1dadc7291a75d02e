"""Each way to train a module, as a function that returns its step: from tokens to loss."""

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import fshard
from benchmarks.limit import limit
from fshard.core.comm_op import CommOp
from fshard.distributed import transport
from fshard.distributed.transport.base import Work
from fshard.plan.analysis.cost_model import sent_bytes
from fshard.sharding.pytree import Tree

Step = Callable[[Tensor], Tensor]

RATE = 3e-4
PRECISIONS = {"fp32": None, "bf16": torch.bfloat16}
"""What each computes in. Parameters, moments and reductions are always float32."""


def functional(
    model: nn.Module,
    mesh: fshard.Mesh,
    dtype: torch.dtype | None,
    *,
    remat: tuple[type, ...] = (),
    lazy: bool = False,
) -> tuple[Callable[..., tuple[Tensor, Tree]], Tree]:
    """The function that gives the loss and its gradients, and the sharded parameters."""
    apply, params, _, buffers = fshard.from_module(model, remat=remat)
    buffers = {name: x.to(mesh.device) for name, x in buffers.items()}

    def forward(params: Tree, tokens: Tensor) -> Tensor:
        return apply(params, buffers, tokens)[0]

    loss = fshard.fsdp(fshard.cast(forward, dtype) if dtype else forward, lazy=lazy)
    return fshard.value_and_grad(loss), fshard.shard(params, mesh)


def planned_step(
    model: nn.Module,
    mesh: fshard.Mesh,
    *,
    dtype: torch.dtype | None = None,
    remat: tuple[type, ...] = (),
    **options: Any,
) -> Step:
    gradient, params = functional(model, mesh, dtype, remat=remat)
    adamw = fshard.optim.adamw(RATE)

    def train(params: Tree, moments: Tree, tokens: Tensor) -> tuple[Tree, Tensor]:
        loss, grads = gradient(params, tokens)
        return adamw.step(params, grads, moments), loss

    planned, state = fshard.jit(train, donate=(0, 1), **options), (params, adamw.init(params))

    def step(tokens: Tensor) -> Tensor:
        nonlocal state
        state, loss = planned(*state, tokens)
        return loss

    step.plan = lambda tokens: planned.plan(*state, tokens)
    step.sent = lambda tokens: [one.sent_bytes for one in step.plan(tokens).collectives]
    return step


def lazy_step(model: nn.Module, mesh: fshard.Mesh, *, dtype: torch.dtype | None) -> Step:
    """The model runs eagerly. Only the update is planned, so that it is made in place."""
    gradient, params = functional(model, mesh, dtype, lazy=True)
    adamw = fshard.optim.adamw(RATE)
    update, moments = fshard.jit(adamw.step, donate=(0, 2)), adamw.init(params)

    def step(tokens: Tensor) -> Tensor:
        nonlocal params, moments
        loss, grads = gradient(params, tokens)
        params, moments = update(params, grads, moments)
        return loss

    def sent(tokens: Tensor) -> list[int]:
        counts, start = [], transport.start

        def counting(comm: CommOp, xs: Sequence[Tensor]) -> Work:
            counts.append(sent_bytes(comm, xs))
            return start(comm, xs)

        with mock.patch.object(transport, "start", counting):
            gradient(params, tokens)
        return counts

    step.sent = sent
    return step


def over_sockets(model: nn.Module, mesh: fshard.Mesh, *, dtype: torch.dtype | None) -> Step:
    """As on several hosts."""
    os.environ["FSHARD_SHARED_MEMORY"] = "0"
    return planned_step(model, fshard.make_mesh(device=mesh.device, timeout=7200), dtype=dtype)


def stepper(model: nn.Module, autocast: torch.dtype | None = None) -> Step:
    adamw = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def step(tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, autocast, enabled=autocast is not None):
            loss = model(tokens)
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        return loss.detach()

    return step


def floor(model: nn.Module, mesh: fshard.Mesh, *, dtype: torch.dtype | None) -> Step:
    return stepper(model.to(mesh.device), dtype)


def at_its_best(
    contestant: Callable[..., Step], model: nn.Module, mesh: fshard.Mesh, **options: Any
) -> Step:
    """With the model edited to chunk its loss, and its blocks compiled."""
    model.chunked = True
    for block in model.blocks:
        block.compile()
    return contestant(model, mesh, **options)


def ddp(model: nn.Module, mesh: fshard.Mesh, *, dtype: torch.dtype | None) -> Step:
    wrap = torch.nn.parallel.DistributedDataParallel
    return stepper(
        wrap(model.to(mesh.device), gradient_as_bucket_view=True, broadcast_buffers=False), dtype
    )


def fsdp2(
    model: nn.Module, mesh: fshard.Mesh, *, dtype: torch.dtype | None, compile: bool = False
) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    grid = init_device_mesh(mesh.device.type, (mesh.size,))
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for block in model.blocks:
        if compile:
            block.compile()
        fully_shard(block, mesh=grid, mp_policy=policy)
    return stepper(fully_shard(model, mesh=grid, mp_policy=policy))


def fsdp1(model: nn.Module, mesh: fshard.Mesh, *, dtype: torch.dtype | None) -> Step:
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, wrap

    policy = wrap.ModuleWrapPolicy({type(model.blocks[0])})
    mixed = dtype and MixedPrecision(dtype, torch.float32)
    options = {"auto_wrap_policy": policy, "mixed_precision": mixed, "device_id": mesh.device}
    return stepper(FullyShardedDataParallel(model, **options))


def zero3(model: nn.Module, mesh: fshard.Mesh, *, dtype: torch.dtype | None) -> Step:
    os.environ["DS_ACCELERATOR"] = mesh.device.type
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "bf16": {"enabled": dtype is not None},
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
    }
    adamw = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config)

    def step(tokens: Tensor) -> Tensor:
        loss = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


CONTESTANTS = {
    "fshard": planned_step,
    "fshard compiled": functools.partial(planned_step, compile=True),
    "fshard, sockets": over_sockets,
    "fshard lazy": lazy_step,
    "FSDP2": fsdp2,
    "FSDP2 compiled": functools.partial(fsdp2, compile=True),
    "FSDP2 best": functools.partial(at_its_best, fsdp2),
    "FSDP1": fsdp1,
    **({"ZeRO-3": zero3} if importlib.util.find_spec("deepspeed") else {}),
    "DDP": ddp,
    "floor": floor,
    "floor best": functools.partial(at_its_best, floor),
    "limit": limit,
}
ALONE = ("floor", "floor best", "limit")
"""These do not communicate, so their losses differ on several ranks."""


def usual(on_gpus: bool, ranks: int, workload: str) -> list[str]:
    """The contestants that differ here. On one rank, the floor is plain PyTorch."""
    left_out = {"fshard, sockets"} if on_gpus or ranks == 1 else set()
    left_out |= {"FSDP1", "ZeRO-3", "DDP"} if ranks == 1 else set()
    if workload == "real":  # Memory for all would run out.
        left_out |= {"fshard lazy", "FSDP2 compiled", "FSDP1", "ZeRO-3", "DDP"}
    if workload not in ("real", "large") or not hasattr(nn, "LinearCrossEntropyOptions"):
        left_out |= {"FSDP2 best", "floor best"}
    return [name for name in CONTESTANTS if name not in left_out]
