"""The CUDA path against the CPU, on as many GPUs as there are, up to two."""

import optree
import pytest
import torch
from oracle import MODES, autograd, batches, close, mlp, mlp_loss, over
from pool import on
from test_mean import COLLECTIVES
from test_remat import noisy_block, stacked

import fshard
from fshard import optim

pytestmark = pytest.mark.gpu
on_gpus = on(min(max(torch.cuda.device_count(), 1), 2), device="cuda")


@pytest.mark.parametrize("offload", [False, True])
@on_gpus
def test_training_follows_one_process_on_the_cpu(mesh, offload):
    params, xs, adamw = mlp(), batches(mesh), optim.adamw(0.01)
    leaves = optree.tree_map(lambda w: w.clone().requires_grad_(), params)
    theirs = torch.optim.AdamW(optree.tree_leaves(leaves), 0.01)
    for _ in range(3):
        theirs.zero_grad()
        over(mlp_loss, xs)(leaves).backward()
        theirs.step()

    def step(p, moments, x):
        return adamw.step(p, fshard.grad(fshard.offload(fshard.fsdp(mlp_loss)))(p, x), moments)

    for mode in MODES:
        p = fshard.shard(params, mesh)
        p = fshard.to_host(p) if offload else p
        state, run = (p, adamw.init(p)), mode(step, donate=(0, 1))
        for _ in range(3):
            state = run(*state, xs[mesh.rank].to(mesh.device))
        part = state[0]["layers"][0]["w"].local
        assert part.is_pinned() if offload else part.is_cuda
        close(state[0], optree.tree_map(torch.detach, leaves), 1e-6)


@on_gpus
def test_a_planned_step_never_waits_for_the_device(mesh):
    p, x = fshard.shard(mlp(), mesh), batches(mesh)[mesh.rank].to(mesh.device)
    adamw = optim.adamw(optim.warmup_cosine(0.1, 1, 5))

    def step(p, moments):
        value, grads = fshard.value_and_grad(fshard.fsdp(mlp_loss))(p, x)
        return *adamw.step(p, optim.clip_by_global_norm(grads, 1.0)[0], moments), value

    step = fshard.jit(step, donate=(0, 1))
    p, moments, first = step(p, adamw.init(p))
    torch.cuda.set_sync_debug_mode("error")
    try:
        *_, second = step(p, moments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close(first, autograd(over(mlp_loss, batches(mesh)), mlp())[0])
    assert second != first


@on_gpus
def test_collectives_and_recomputed_dropout(mesh):
    xs = batches(mesh)
    x, p = xs[mesh.rank].to(mesh.device), fshard.shard(mlp(), mesh)
    for ours, reference in COLLECTIVES.values():
        close(ours(x, mesh), reference(xs, mesh.rank))
    results = []
    for mode in MODES:
        for block in (noisy_block, fshard.remat(noisy_block)):
            torch.manual_seed(mesh.rank)
            grads = fshard.gather(mode(fshard.grad(fshard.fsdp(stacked(block))))(p, x))
            results.append(optree.tree_map(torch.Tensor.cpu, grads))
    close(results, results[:1] * 4)
