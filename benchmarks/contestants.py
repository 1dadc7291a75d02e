"""Each way to train a module, as a function that returns its step: from tokens to loss."""

import functools
import importlib.util
import os

import torch

import fshard

RATE = 3e-4


def ours(model, mesh, *, remat=(), **options):
    apply, params, _, buffers = fshard.from_module(model, remat=remat)
    params, adamw = fshard.shard(params, mesh), fshard.optim.adamw(RATE)
    buffers = {name: x.to(mesh.device) for name, x in buffers.items()}
    gradient = fshard.value_and_grad(fshard.fsdp(lambda p, x: apply(p, buffers, x)[0]))

    def train(params, moments, tokens):
        loss, grads = gradient(params, tokens)
        return adamw.step(params, grads, moments), loss

    planned, state = fshard.jit(train, donate=(0, 1), **options), (params, adamw.init(params))

    def step(tokens):
        nonlocal state
        state, loss = planned(*state, tokens)
        return loss

    step.plan = lambda tokens: planned.plan(*state, tokens)
    return step


def over_sockets(model, mesh):
    """As on several hosts."""
    os.environ["FSHARD_SHARED_MEMORY"] = "0"
    return ours(model, fshard.make_mesh(device=mesh.device, timeout=7200))


def stepper(model):
    adamw = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def step(tokens):
        loss = model(tokens)
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        return loss.detach()

    return step


def floor(model, mesh):
    return stepper(model.to(mesh.device))


def ddp(model, mesh):
    wrap = torch.nn.parallel.DistributedDataParallel
    return stepper(
        wrap(model.to(mesh.device), gradient_as_bucket_view=True, broadcast_buffers=False)
    )


def fsdp2(model, mesh, *, compile=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    grid = init_device_mesh(mesh.device.type, (mesh.size,))
    for block in model.blocks:
        if compile:
            block.compile()
        fully_shard(block, mesh=grid)
    return stepper(fully_shard(model, mesh=grid))


def fsdp1(model, mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    policy = wrap.ModuleWrapPolicy({type(model.blocks[0])})
    return stepper(FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=mesh.device))


def zero3(model, mesh):
    os.environ["DS_ACCELERATOR"] = mesh.device.type
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "gradient_clipping": 0.0,
        "steps_per_print": 10**9,
    }
    adamw = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw, config=config)

    def step(tokens):
        loss = engine(tokens)
        engine.backward(loss)
        engine.step()
        return loss.detach()

    return step


CONTESTANTS = {
    "fshard": ours,
    "fshard compiled": functools.partial(ours, compile=True),
    "fshard, sockets": over_sockets,
    "FSDP2": fsdp2,
    "FSDP2 compiled": functools.partial(fsdp2, compile=True),
    "FSDP1": fsdp1,
    **({"ZeRO-3": zero3} if importlib.util.find_spec("deepspeed") else {}),
    "DDP": ddp,
    "floor": floor,
}
