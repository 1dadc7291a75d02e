"""`pmax`, collectives on trees, `ragged_all_to_all` and `seeded`, against one process."""

import math

import pytest
import torch
from torch import func

import fshard

from support.oracle import MODES, autograd, close, counted, randn, refused
from support.pool import on, on_both
from support.samples import COLLECTIVES


@on_both("sockets 3")
def test_pmax_is_exact_in_every_dtype_and_keeps_nan(mesh):
    special = [[-0.5, math.nan, -math.inf, -3], [-2, 1, -math.inf, math.inf], [-1, 2, -math.nan, 0]]
    rows = torch.tensor(special, device=mesh.device)
    floats = [rows.to(x) for x in (torch.float64, torch.float32, torch.bfloat16)]
    counts = torch.tensor([[2**60, -5], [2**60 + 1, -7], [0, -6]], device=mesh.device)
    stacks = [*floats, counts, counts.to(torch.int16), counts < 0]
    for mode in MODES:
        found = mode(fshard.pmax)([x[mesh.rank] for x in stacks], mesh)
        torch.testing.assert_close(
            found, [x.amax(0) for x in stacks], rtol=0, atol=0, equal_nan=True
        )
    with refused("complex"):
        fshard.pmax(torch.ones(2, dtype=torch.complex64), mesh)


@on_both("sockets 3")
def test_ranks_that_tie_share_the_gradient_of_pmax(mesh):
    w, scales = randn(4, seed=0).abs(), [1.0, 2.0, 2.0]
    gradient = fshard.grad(fshard.fsdp(lambda w: fshard.pmax(w * scales[mesh.rank], mesh).sum()))
    for mode in MODES:
        close(mode(gradient)(fshard.shard(w, mesh)), torch.full_like(w, 2))


@on_both(2)
def test_a_collective_on_a_tree_is_that_of_each_leaf(mesh):
    def tree(r):
        return {"a": randn(2, 4, seed=r), "b": [randn(4, 2, seed=r), randn(2, 2, seed=r).float()]}

    for collective, expected in COLLECTIVES.values():
        wanted = fshard.tree.map(lambda *xs: expected(list(xs), mesh.rank), tree(0), tree(1))
        for mode in MODES:
            close(mode(collective)(tree(mesh.rank), mesh), wanted, 1e-6)
    means = fshard.pmean({"count": mesh.rank, "loss": 2.0 * mesh.rank, "none": None}, mesh)
    assert means == {"count": 0.5, "loss": 1.0, "none": None}
    plan = fshard.jit(fshard.psum).plan(tree(0), mesh)
    assert [c.dtype for c in plan.collectives] == [torch.float64, torch.float32]
    with refused('leaf "a"', 'leaf "b"'):
        fshard.psum({"ab"[mesh.rank]: 1}, mesh)
    with refused("Sharded", 'leaf "w"'):
        fshard.psum(fshard.shard({"w": torch.ones(2)}, mesh), mesh)


@on(2)
def test_backward_leaves_out_a_leaf_that_no_loss_uses(mesh):
    def loss(w):
        return fshard.psum({"loss": w.square(), "metric": (w - w).sqrt()}, mesh)["loss"].sum()

    w = randn(3, seed=0)
    for mode in MODES:
        close(mode(fshard.grad(fshard.fsdp(loss)))(fshard.shard(w, mesh)), 4 * w)


@on("2x2")
def test_lines_of_a_mesh_may_sum_trees_of_different_sizes(mesh):
    x = torch.ones(2**20 if mesh["replicate"].rank else 1)
    for mode in MODES:
        close(mode(fshard.psum)([x, x, x], mesh["shard"]), [2 * x] * 3)


SIZES = [[2, 0, 1], [0, 0, 0], [3, 0, 4]]


def arrivals(xs, rank):
    return torch.cat([x.split(sizes)[rank] for x, sizes in zip(xs, SIZES, strict=True)])


@on_both("sockets 3", quick=3)
def test_ragged_rows_arrive_in_rank_order_and_can_be_sent_back(mesh):
    xs = [randn(2, sum(sizes), seed=r).T for r, sizes in enumerate(SIZES)]
    x, sizes = xs[mesh.rank], SIZES[mesh.rank]
    for mode in MODES:
        for given in (sizes, torch.tensor(sizes), list(torch.tensor(sizes, device=mesh.device))):
            rows, received = mode(fshard.ragged_all_to_all)(x, given, mesh)
            close(rows, arrivals(xs, mesh.rank))
            assert received.tolist() == [row[mesh.rank] for row in SIZES]
        close(mode(fshard.ragged_all_to_all)(rows, received, mesh)[0], x)


@pytest.mark.slow
@on_both("sockets 3")
def test_ragged_rows_are_differentiated_and_batched(mesh):
    xs, w = [randn(sum(sizes), 2, seed=r) for r, sizes in enumerate(SIZES)], randn(2, 2, seed=9)
    sizes = torch.tensor(SIZES[mesh.rank], device=mesh.device)

    def loss(w, x):
        rows, _ = fshard.ragged_all_to_all((x @ w).sin(), sizes + 0, mesh)
        return (rows @ w).cos().sum() * (mesh.rank + 1)

    def objective(w):
        ys = [(x @ w).sin() for x in xs]
        return sum((arrivals(ys, r) @ w).cos().sum() * (r + 1) for r in range(3)) / 3

    p, x, f = fshard.shard(w, mesh), xs[mesh.rank], fshard.fsdp(loss)
    product = func.jvp(func.grad(objective), (w,), (w,))[1]
    for mode in MODES:
        for each in (f, fshard.remat(f), fshard.fsdp(loss, lazy=True)):
            close(mode(fshard.value_and_grad(each))(p, x), autograd(objective, w))
        twice = fshard.grad(lambda p, v, x: fshard.tree.vdot(fshard.grad(f)(p, x), v))
        close(mode(twice)(p, p, x), product)
    close(func.jvp(lambda p: func.grad(f)(p, x), (p,), (p,))[1], product)
    batched = func.vmap(lambda x: fshard.ragged_all_to_all(x, sizes, mesh)[0], 1, 1)
    for mode in MODES:
        close(mode(batched)(x), arrivals(xs, mesh.rank))


@on_both("2x2")
def test_one_plan_serves_any_ragged_sizes(mesh):
    line = mesh["shard"]
    step, recordings = counted(lambda x, sizes: fshard.ragged_all_to_all(x, sizes, line)[0] * 2)
    x = torch.arange(4.0, device=mesh.device)
    for first in (0, 1 + mesh["replicate"].rank, 4):
        own = x.tensor_split([first])[line.rank]
        close(step(x, torch.tensor([first, 4 - first])), 2 * torch.cat([own, own]))
    assert len(recordings) == 1


@pytest.mark.filterwarnings("error")
def test_a_plan_counts_ragged_rows_as_balanced():
    def there_and_back(x, sizes):
        rows, received = fshard.ragged_all_to_all(x, sizes, mesh)
        return fshard.ragged_all_to_all(rows.repeat(1, 2), received, mesh)

    mesh = fshard.abstract_mesh({"ep": 4})
    plan = fshard.jit(there_and_back).plan(torch.ones(8, 3), torch.zeros(4, dtype=torch.int64))
    assert [c.sent_bytes for c in plan.collectives if c.kind == "ragged_all_to_all"] == [72, 144]


@on_both(2)
def test_bad_ragged_sizes_on_one_rank_are_an_error_on_all(mesh):
    x = torch.ones(3, 2, device=mesh.device)
    faults = [
        ([1, 1], "add up"),
        ([4, -1], "0 or more"),
        ([3], "2 integers"),
        ([1.0, 2.0], "integers"),
    ]
    for mode in MODES:
        exchange = mode(fshard.ragged_all_to_all)
        for sizes, words in faults:
            with refused(words):
                exchange(x, torch.tensor(sizes if mesh.rank else [1, 2]), mesh)
        with refused("rows", "on rank 1"):
            exchange(x[:, : 1 + mesh.rank], [1, 2], mesh)
        assert len(exchange(x, [1, 2], mesh)[0]) == 2 + 2 * mesh.rank


def noisy(w, x):
    return torch.dropout(x @ w, 0.5, True).square().sum() * torch.rand(()).to(x.device)


@on_both(2)
def test_seeded_draws_from_its_key_and_leaves_the_generators(mesh):
    w, x = randn(4, 4, seed=0), randn(6, 4, seed=1)
    p, seeded = fshard.shard(w, mesh), fshard.seeded(noisy)

    def gradient(f):
        return fshard.value_and_grad(fshard.fsdp(lambda w, key: f(key, w, x)))

    jitted, recordings = counted(gradient(seeded))
    others = [gradient(fshard.remat(seeded)), gradient(fshard.seeded(fshard.remat(noisy)))]
    steps = [gradient(seeded), jitted, *others, *map(fshard.jit, others)]
    for key in (3, -4):
        torch.manual_seed(key)
        expected = autograd(lambda w: noisy(w, x), w)
        torch.manual_seed(mesh.rank)
        following = noisy(w, x)
        torch.manual_seed(mesh.rank)
        for step in steps:
            close(step(p, torch.tensor(key)), expected)
        close(fshard.jit(gradient(seeded))(p, key), expected)
        close(func.grad(seeded, argnums=1)(torch.tensor(key), w, x), expected[1])
        close(noisy(w, x), following)
    assert len(recordings) == 1


def test_seeded_restores_after_an_error_and_refuses_a_bad_key():
    state = torch.get_rng_state()
    with pytest.raises(ZeroDivisionError):
        fshard.seeded(lambda: float(torch.rand(())) / 0)(1)
    assert torch.equal(torch.get_rng_state(), state)
    draw = fshard.seeded(lambda: torch.rand(()))
    for key in (1.5, None, torch.ones(()), torch.arange(2)):
        with refused("key first"):
            draw(key)
    with refused("vmap"):
        func.vmap(draw)(torch.arange(2))
