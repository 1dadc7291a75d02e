"""`reshard`, against sharding the full tensors anew."""

import pytest
import torch
from torch import func

import fshard

from support.oracle import MODES, autograd, batches, close, mlp, mlp_loss, over, randn, refused
from support.pool import on, on_both, slow
from support.samples import random_rule, random_tree


def assert_same_shards(ours, expected):
    for name, x in expected.items():
        assert ours[name].layout == x.layout and ours[name].dtype == x.dtype, name
        pair = (y.local.cpu().flatten().view(torch.uint8) for y in (ours[name], x))
        assert torch.equal(*pair), name


@pytest.mark.parametrize("seeds", [range(2), slow(range(2, 30))])
@on_both("sockets 3", slow("2x2"))
def test_resharding_gives_what_shard_would(mesh, seeds):
    for seed in seeds:
        tree, rule = random_tree(seed), random_rule(seed + 100, mesh)
        source = fshard.shard(tree, mesh, rule=random_rule(seed, mesh))
        for mode in MODES:
            moved = mode(fshard.reshard)(source, rule=rule)
            assert_same_shards(moved, fshard.shard(tree, mesh, rule=rule))
    hosted = fshard.reshard(fshard.to_host(source), rule=rule)
    assert_same_shards(hosted, fshard.to_host(moved))


@pytest.mark.slow
@on_both("2x2")
def test_resharding_is_differentiated_and_batched(mesh):
    whole, xs = mlp(), batches(mesh)
    objective, x = over(mlp_loss, xs), xs[mesh.rank]
    product = func.jvp(func.grad(objective), (whole,), (whole,))[1]
    for seed in range(2):
        params, rule = fshard.shard(whole, mesh, rule=random_rule(seed, mesh)), random_rule(9, mesh)

        def loss(p, rule=rule):
            return fshard.fsdp(mlp_loss)(fshard.reshard(p, rule=rule), x)

        for mode in MODES:
            close(mode(fshard.value_and_grad(loss))(params), autograd(objective, whole))
        close(func.jvp(func.grad(loss), (params,), (params,))[1], product)
    stack = randn(2, 3, 5, seed=0)
    turn = func.vmap(lambda w: fshard.reshard(w, rule=lambda *_: {"shard": 1, "replicate": 0}))
    close(turn(fshard.shard(stack, mesh, rule=lambda *_: {"shard": 1})), stack)


@pytest.mark.parametrize("stage", [1, 2])
@on_both("sockets 3")
def test_zero_keeps_whole_parameters_and_sharded_moments(mesh, stage):
    def replicated(path, x):
        return {}

    def split(path, x):
        return {"shard": 0} if x.ndim else {}

    def step(params, state, x):
        shards = fshard.reshard(params, rule=split)
        if stage == 1:
            grads = fshard.reshard(fshard.grad(fshard.fsdp(mlp_loss))(params, x), rule=split)
        else:
            grads = fshard.scatter(fshard.grad(mlp_loss)(fshard.gather(params), x), shards)
        shards, state = optimizer.step(shards, grads, state)
        return fshard.reshard(shards, rule=replicated), state

    optimizer, xs, expected = fshard.optim.adamw(0.1), batches(mesh), mlp()
    leaves = [x.requires_grad_() for x in torch.utils._pytree.tree_leaves(expected)]
    reference = torch.optim.AdamW(leaves, 0.1)
    for _ in range(2):
        reference.zero_grad()
        over(mlp_loss, xs)(expected).backward()
        reference.step()
    for mode in MODES:
        params, run = fshard.shard(mlp(), mesh, rule=replicated), mode(step, donate=(0, 1))
        state = optimizer.init(fshard.reshard(params, rule=split))
        for _ in range(2):
            params, state = run(params, state, xs[mesh.rank])
        close(params, expected, 1e-7)
        assert params["layers"][0]["w"].local.shape == (5, 5)


def test_a_rank_sends_only_what_others_lack_and_never_holds_the_whole():
    mesh = fshard.abstract_mesh({"shard": 16})
    w = fshard.shard(torch.empty(1024, 1024, device="meta"), mesh)
    plan = fshard.jit(fshard.reshard).plan(w, rule=lambda *_: {"shard": 1})
    assert [(c.kind, c.sent_bytes) for c in plan.collectives] == [("reshard", 4 * 64 * 960)]
    assert plan.peak_bytes <= 4 * w.local.nbytes
    copies = fshard.shard(torch.empty(32, 32), mesh, rule=lambda *_: {})
    assert fshard.jit(fshard.reshard).plan(copies, rule=lambda *_: {"shard": 1}).collectives == ()


@on(2)
def test_a_bad_rule_is_an_error_on_every_rank(mesh):
    w = fshard.shard({"w": torch.ones(4, 4, 4)}, mesh)
    for mode in MODES:
        with refused("no axis 'tp'"):
            mode(fshard.reshard)(w, rule=lambda *_: {"tp" if mesh.rank else "shard": 1})
        with refused("to be", "rank 1"):
            mode(fshard.reshard)(w, rule=lambda *_: {"shard": 1 + mesh.rank})
    with refused("fshard.shard"):
        fshard.reshard(torch.ones(2), rule=lambda *_: {})
