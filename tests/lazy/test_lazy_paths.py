"""Ranks that take different paths through a lazy function all finish, with the right gradients."""

import math
import random

import optree
import pytest
import torch

import fshard

from support.oracle import autograd, batches, close, layer, lazy, mlp, mlp_loss, randn, refused
from support.pool import long, on, on_both, slow
from support.samples import random_rule

DEPTH = 6


def along(params, x, path, block=layer):
    for i, how in path:
        p = params["layers"][i]
        if how == "frozen":
            with torch.no_grad():
                features = layer(p, x)
            x = x + features
        else:
            x = (block if how == "block" else layer)(p, x)
    return x.square().mean()


def random_path(pick):
    hows = ["plain", "plain", "block", "frozen"]
    return [(pick.randrange(DEPTH), pick.choice(hows)) for _ in range(pick.choice([0, 2, 5, 9]))]


def try_random_paths(mesh, seed, folder):
    pick, params, xs = random.Random(seed), mlp(DEPTH), batches(mesh, seed=seed)
    p = fshard.shard(params, mesh, rule=pick.choice([None, random_rule(seed, mesh)]))
    p = pick.choice([p, p, fshard.to_host(p), fshard.to_disk(p, folder)])
    schedule = {
        "prefetch": pick.choice([0, 1, 3, math.inf]),
        "bucket_bytes": pick.choice([0, 240, 700, math.inf]),
        "keep_bytes": pick.choice([0, 0, 500, math.inf]),
    }
    f = lazy(lambda p, x, path: along(p, x, path, fshard.remat(layer)), **schedule)
    f = fshard.offload(pick.choice([f, f, fshard.remat(f), fshard.cast(f, torch.float64)]))
    for _ in range(3):  # Each call follows the order that the one before left.
        paths = [random_path(pick) for _ in xs]
        paths = pick.choice([paths, paths, paths[:1] * len(xs)])
        x, path = xs[mesh.rank], paths[mesh.rank]
        way = pick.choice(["grad", "backward", "each", "once"])
        if way == "backward":
            leaves = optree.tree_map(lambda x: x.detach().requires_grad_(), p)
            f(leaves, x, path).backward()
            grads = optree.tree_map(lambda x: x.grad, leaves)
        elif way == "grad":
            grads = fshard.grad(f)(p, x, path)
        else:
            grads = fshard.accumulate(f, 2, reduce=way)(p, x, path)[1]

        def objective(params):
            losses = (along(params, x, path) for x, path in zip(xs, paths, strict=True))
            return sum(losses) / len(xs) + 0 * params["gain"]

        close(grads, autograd(objective, params)[1])


@pytest.mark.parametrize("seeds", [range(6), slow(range(6, 18)), long(range(18, 112))])
@on_both(slow(2), "sockets 3", slow("2x2"))
def test_each_rank_takes_a_random_path(mesh, seeds, tmp_path):
    for seed in seeds:
        try:
            try_random_paths(mesh, seed, tmp_path)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise


@pytest.mark.slow
@on("sim 3")
def test_random_paths_on_simulated_gpus(mesh, tmp_path):
    for seed in range(4):
        try_random_paths(mesh, seed, tmp_path)


@on_both(2, slow("sockets 3"))
def test_the_users_collectives_may_come_after_different_paths(mesh):
    params, xs = mlp(DEPTH), batches(mesh)

    def before(p, x, rank):
        for i in range(2 * rank):
            x = layer(p["layers"][i], x)
        return x * p["gain"]

    def after(p, x, mean, rank):
        return along(p, x - mean, [(5 - i, "plain") for i in range(3 - rank)])

    def loss(p, x):
        x = before(p, x, mesh.rank)
        return after(p, x, fshard.pmean(x, mesh), mesh.rank)

    def objective(p):
        ys = [before(p, x, rank) for rank, x in enumerate(xs)]
        return sum(after(p, y, sum(ys) / len(ys), rank) for rank, y in enumerate(ys)) / len(ys)

    p = fshard.shard(params, mesh)
    for f in (lazy(loss), lazy(fshard.remat(loss))):
        close(fshard.value_and_grad(f)(p, xs[mesh.rank]), autograd(objective, params))
    with refused("end of a lazy call", "all_reduce"):
        lazy(lambda p: fshard.psum(1, mesh) if mesh.rank else None)(p)


@on_both(2)
def test_two_calls_in_one_loss(mesh):
    params, other, xs = mlp(DEPTH), mlp(DEPTH, seed=9), batches(mesh)
    paths = [[(i, "plain") for i in path] for path in [(0, 1, 2, 3), (5,)]]

    def loss(f, p, q, x, rank):
        with torch.no_grad():
            reference = f(q, x, paths[1 - rank])
        return (f(p, x, paths[rank]) - reference) * f(p, x, paths[1 - rank])

    p, q = fshard.shard((params, other), mesh)
    found = fshard.grad(loss, argnums=1)(lazy(along), p, q, xs[mesh.rank], mesh.rank)
    both = autograd(lambda p: sum(loss(along, p, other, xs[r], r) for r in (0, 1)) / 2, params)
    close(found, both[1])


class Fails(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, _):
        raise ValueError("a bad batch")


@pytest.mark.parametrize("where", ["first", "forward", "caught", "after", "backward"])
@on_both(2, slow("sockets 3"), quick=3)
def test_an_exception_on_one_rank_reaches_all_and_the_mesh_stays_usable(mesh, where):
    params, x = mlp(DEPTH), randn(4, 5, seed=0)

    def fail(now):
        if now == where and mesh.rank == 1:
            raise ValueError("a bad batch")

    def model(p, x):
        fail("first")
        x = layer(p["layers"][1], layer(p["layers"][0], x))
        fail("forward"), fail("caught")
        x = Fails.apply(x) if where == "backward" and mesh.rank == 1 else x
        try:
            return mlp_loss(p, x)
        except fshard.FshardError:
            if where != "caught":
                raise
            return x.sum()

    def loss(p, x):
        value = lazy(model)(p, x)
        fail("after")
        return value

    p = fshard.shard(params, mesh)
    ours = pytest.raises(ValueError, match="a bad batch")
    with ours if mesh.rank == 1 else refused("Rank 1 failed", "ValueError: a bad batch"):
        fshard.grad(loss)(p, x)
    close(fshard.grad(lazy(mlp_loss))(p, x), autograd(lambda p: mlp_loss(p, x), params)[1])
