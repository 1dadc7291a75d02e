"""`local=`: a function that gets blocks, against the same function in one process."""

import pytest
import torch

import fshard

from support import pool
from support.oracle import MODES, autograd, close, dot, paths, randn, refused
from support.pool import on, on_both, slow

TP, DP = "replicate", "shard"
RULES = {"up": {TP: 0, DP: 0}, "bias": {TP: 0}, "down": {TP: 1, DP: 0}, "gain": {DP: 0}}


def weights(hidden=5):
    shapes = {"up": (hidden, 3), "bias": (hidden,), "down": (3, hidden), "gain": (3,)}
    return {name: randn(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def sharded(tree, mesh):
    def rule(path, x):
        return {a: dim for a, dim in RULES[path.rpartition(".")[2]].items() if a in mesh.names}

    return fshard.shard(tree, mesh, rule=rule)


def loss(p, x, total=lambda y: y):
    hidden = torch.tanh(x.to(p["up"].dtype) @ p["up"].T + p["bias"])
    return (total(hidden @ p["down"].T) * p["gain"]).square().mean()


def problem(mesh, hidden=5):
    """The weights, the loss of a block of them, this rank's batch, and the shared objective."""
    xs = [randn(4, 3, seed=10 + r) for r in range(mesh[DP].size)]

    def parallel(p, x):
        return loss(p, x, lambda y: fshard.psum(y, mesh[TP]))

    def objective(p):
        return sum(loss(p, x) for x in xs) / len(xs)

    return weights(hidden), parallel, xs[mesh[DP].rank], objective


def steps(f):
    """Ways to take the value and gradient of `f`, which all mean the same."""
    plain, lazy = fshard.fsdp(f, local=TP), fshard.fsdp(f, local=[TP], lazy=True)
    return {
        "plain": fshard.value_and_grad(plain),
        "lazy": fshard.value_and_grad(lazy),
        "by leaf": fshard.value_and_grad(
            fshard.fsdp(f, local=lambda path, x: TP * (path != "gain") or ())
        ),
        "gather": fshard.value_and_grad(lambda p, x: f(fshard.gather(p, local=TP), x)),
        "remat inside": fshard.value_and_grad(fshard.fsdp(fshard.remat(f), local=TP)),
        "remat outside": fshard.value_and_grad(fshard.remat(plain)),
        "each": fshard.accumulate(plain, 2),
        "once": fshard.accumulate(plain, 2, reduce="once"),
        "once, weighted": fshard.accumulate(fshard.remat(plain), 2, reduce="once", weight=len),
        "once, lazy": fshard.accumulate(lazy, 2, reduce="once"),
    }


@pytest.mark.parametrize("hidden", [5, slow(1)])
@on_both(slow("2x2"), "2x1")
def test_uneven_blocks_get_one_processs_gradients_under_every_transform(mesh, hidden):
    whole, f, x, objective = problem(mesh, hidden)
    params, expected = sharded(whole, mesh), autograd(objective, whole)
    for step in steps(f).values():
        for mode in MODES:
            close(mode(step)(params, x), expected)


@on_both("2x2")
def test_blocks_are_cast_and_offloaded(mesh):
    whole, f, x, objective = problem(mesh)
    params, expected = fshard.to_host(sharded(whole, mesh)), autograd(objective, whole)
    for lazy, mode in ((False, fshard.jit), (False, MODES[0]), (True, MODES[0])):
        inner = fshard.fsdp(f, local=TP, lazy=lazy)
        close(mode(fshard.value_and_grad(fshard.offload(inner)))(params, x), expected)
        narrow = fshard.offload(fshard.cast(inner, torch.float32))
        close(mode(fshard.accumulate(narrow, 2, reduce="once"))(params, x)[1], expected[1], 1e-4)


@pytest.mark.slow
@on_both("2x2")
def test_torch_func_nests_through_blocks(mesh):
    whole, f, x, objective = problem(mesh)
    params, grad = sharded(whole, mesh), torch.func.grad(fshard.fsdp(f, local=TP))
    expected = torch.func.jvp(torch.func.grad(objective), (whole,), (whole,))[1]
    close(torch.func.jvp(lambda p: grad(p, x), (params,), (params,))[1], expected)
    twice = fshard.grad(lambda p, v: fshard.tree.vdot(grad(p, x), v))
    for mode in MODES:
        close(mode(twice)(params, params), expected)
    rows = torch.func.vmap(grad, in_dims=(None, 0))(params, x)
    close(fshard.tree.map(lambda g: g.mean(0), fshard.gather(rows)), autograd(objective, whole)[1])


@on_both("2x2")
def test_scatter_is_the_adjoint_of_gather(mesh):
    whole = weights()
    params = sharded(whole, mesh)
    blocks = fshard.gather(params, local=TP)
    for name, block in blocks.items():
        dim = RULES[name].get(TP)
        close(block, whole[name] if dim is None else whole[name].chunk(2, dim)[mesh[TP].rank])
    ys = {name: randn(*x.shape, seed=mesh.rank) for name, x in blocks.items()}
    back = fshard.scatter(ys, params, local=TP)
    close(fshard.tree.vdot(back, params), fshard.pmean(dot(ys, blocks), mesh))


@on("2x2")
def test_offsets_say_where_a_shard_or_a_block_begins(mesh):
    whole = weights()
    for name, x in sharded(whole, mesh).items():
        assert x.numel() == whole[name].numel()
        for local, part in ((None, x.local), (TP, fshard.gather(x, local=TP))):
            spans = zip(x.offsets(local=local), part.shape, strict=True)
            assert torch.equal(whole[name][tuple(slice(at, at + n) for at, n in spans)], part)


@on("2x2")
def test_ranks_with_blocks_of_different_sizes_make_one_plan(mesh):
    whole, f, x, objective = problem(mesh)
    params, expected = sharded(whole, mesh), autograd(objective, whole)
    for size in (60, 90, 110):  # Each lies between what two lines of the mesh would count.
        step = fshard.value_and_grad(fshard.fsdp(f, local=TP))
        schedule = fshard.Schedule(bucket_bytes=size, keep_bytes=size)
        close(fshard.jit(step, schedule=schedule)(params, x), expected)


def test_the_other_axes_are_bucketed_and_reduced_once():
    mesh = fshard.abstract_mesh({TP: 2, DP: 2})
    whole, f, x, _ = problem(mesh)
    step = fshard.accumulate(fshard.fsdp(f, local=TP), 4, reduce="once")
    plan = fshard.jit(step).plan(sharded(whole, mesh), x)
    reductions = [c for c in plan.collectives if c.kind == "reduce_scatter"]
    assert [sorted(c.paths) for c in reductions] == [["down", "gain", "up"]]
    assert sorted(paths(plan, "all_reduce")) == ["bias", "gain"]


@on("2x2")
def test_a_bad_axis_is_refused_on_every_rank(mesh):
    params = sharded(weights(), mesh)
    for mode in MODES:
        with refused("'tp'", "no such axis"):
            mode(fshard.fsdp(len, local="tp"))(params)
        with refused("None", 'leaf "bias"'):
            mode(fshard.fsdp(len, local=lambda path, x: None))(params)
        with refused('leaf "up"', "strided"):
            mode(fshard.fsdp(len, local=DP))(params)
    with refused("local is Mesh"):
        fshard.fsdp(len, local=mesh[TP])
    with refused("block"):
        fshard.scatter(weights(), params, local=TP)
    with refused("Rank 0 has"):
        fshard.gather(params, local=TP if mesh.rank else ())
    close(params, weights())


def adamw_steps(step, params, x):
    adamw = fshard.optim.adamw(0.1)

    def train(params, moments, x):
        grads, _ = fshard.optim.clip_by_global_norm(step(params, x), 0.1)
        return adamw.step(params, grads, moments)

    state, train = (params, adamw.init(params)), fshard.jit(train, donate=(0, 1))
    for _ in range(2):
        state = train(*state, x)
    return dict(zip(("params", "moments"), state, strict=True))


def train_and_save(mesh, folder):
    whole, f, x, _ = problem(mesh)
    params = sharded(whole, mesh)
    fshard.save(folder, adamw_steps(fshard.grad(fshard.fsdp(f, local=TP)), params, x))


def load_and_save(mesh, source, target):
    params = sharded(weights(), mesh) if TP in mesh.names else fshard.shard(weights(), mesh)
    state = fshard.load(source, {"params": params, "moments": fshard.optim.adamw().init(params)})
    fshard.save(target, state)
    return fshard.gather(state)


def test_a_checkpoint_of_two_axes_loads_on_plain_ranks_and_back(tmp_path):
    pool.run("2x2", train_and_save, tmp_path / "2x2")
    expected, *_, objective = problem(fshard.abstract_mesh({TP: 2, DP: 2}))
    adamw = torch.optim.AdamW([x.requires_grad_() for x in expected.values()], 0.1)
    for _ in range(2):
        adamw.zero_grad()
        objective(expected).backward()
        assert torch.nn.utils.clip_grad_norm_(expected.values(), 0.1) > 0.1
        adamw.step()
    squares = {name: adamw.state[x]["exp_avg_sq"] for name, x in expected.items()}
    for ranks in (1, 3, 4):
        plain = pool.run(ranks, load_and_save, tmp_path / "2x2", tmp_path / str(ranks))
        back = pool.run("2x2", load_and_save, tmp_path / str(ranks), tmp_path / f"{ranks} back")
        for state in (*plain, *back):
            close((state["params"], state["moments"]["exp_avg_sq"]), (expected, squares), 1e-8)
