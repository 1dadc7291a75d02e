"""The Mean law: a per-rank scalar stands for its mean over ranks."""

import itertools

import pytest
import torch
from torch import func

import fshard

from support.oracle import MODES, autograd, batches, close, dot, mlp, mlp_loss, over, randn, refused
from support.pool import WORLDS, on_both, slow
from support.samples import COLLECTIVES, random_rule


@on_both(*WORLDS, quick=2)
def test_gradients_are_those_of_the_mean_over_ranks(mesh):
    for seed in range(3):
        params, xs = mlp(seed=seed), batches(mesh, seed=seed)
        sharded = fshard.shard(params, mesh, rule=random_rule(seed, mesh) if seed else None)
        value, grads = autograd(over(mlp_loss, xs), params)
        x, loss = xs[mesh.rank], fshard.fsdp(mlp_loss)
        own = func.grad(mlp_loss, argnums=1)(params, x)
        for mode in MODES:
            close(mode(func.grad(loss, argnums=(0, 1)))(sharded, x), (grads, own))
            both = fshard.value_and_grad(loss, argnums=(0, 1))
            close(mode(both)(sharded, x), (value, (grads, own)))


@on_both(*WORLDS)
def test_a_ratio_of_sums_has_the_right_gradient(mesh):
    params = mlp()
    xs = [randn(1 + 2 * rank, 5, seed=rank) for rank in range(mesh.size)]

    def loss(p, x):
        return fshard.psum(mlp_loss(p, x) * len(x), mesh) / fshard.psum(len(x), mesh)

    for mode in MODES:
        ours = mode(fshard.value_and_grad(fshard.fsdp(loss)))(
            fshard.shard(params, mesh), xs[mesh.rank]
        )
        close(ours, autograd(lambda p: mlp_loss(p, torch.cat(xs)), params))


@on_both(*WORLDS)
def test_local_parts_are_scaled_so_that_whole_values_come_out_right(mesh):
    params, xs = mlp(), batches(mesh)
    sharded, w = fshard.shard(params, mesh), params["layers"][0]["w"]
    rate = torch.tensor(0.3, dtype=torch.float64)

    def scaled(rate, p, x):
        return fshard.fsdp(mlp_loss)(fshard.tree.map(lambda t: t * rate, p), x)

    def reference(both):
        return over(mlp_loss, xs)(torch.utils._pytree.tree_map(lambda t: t * both[0], both[1]))

    for mode in MODES:
        penalty = func.grad(lambda p: fshard.psum(p.local.square().sum(), mesh["shard"]))
        close(mode(penalty)(sharded["layers"][0]["w"]), 2 * w)
        ours = mode(fshard.value_and_grad(fshard.tree.norm))(sharded)
        close(ours, autograd(lambda p: dot(p, p).sqrt(), params))
        by_rate, by_params = mode(fshard.grad(scaled, argnums=(0, 1)))(rate, sharded, xs[mesh.rank])
        close((fshard.pmean(by_rate, mesh), by_params), autograd(reference, (rate, params))[1])


@on_both(*WORLDS)
def test_each_collective_has_its_value_adjoint_tangent_and_batching(mesh):
    for group in dict.fromkeys([mesh, *(mesh[axis] for axis, _ in mesh.axes)]):
        for ours, reference in COLLECTIVES.values():
            check_collective(group, ours, reference)


def check_collective(mesh, ours, reference):
    xs = [randn(2, 12, seed=rank).t() for rank in mesh.members]
    ts = [randn(12, 2, seed=9 + rank) for rank in mesh.members]
    x, t, r = xs[mesh.rank], ts[mesh.rank], mesh.rank

    def f(x):
        return ours(x, mesh)

    def everything(x, t):
        gradient = func.grad(lambda x: (f(x).sin() * (r + 1)).sum())(x)
        batched = func.vmap(f, in_dims=2)(torch.stack([x, t], 2))
        return f(x), gradient, func.jvp(f, (x,), (t,))[1], batched

    def total(xs):
        return sum((reference(xs, q).sin() * (q + 1)).sum() for q in range(mesh.size))

    y, dy = func.jvp(lambda xs: reference(xs, r), (xs,), (ts,))
    both = torch.stack([y, reference(ts, r)])
    for mode in MODES:
        close(mode(everything)(x, t), (y, autograd(total, xs)[1][r], dy, both))


@on_both("sockets 3")
def test_integers_and_booleans_are_summed_exactly(mesh):
    assert fshard.psum(torch.tensor([True, mesh.rank == 0]), mesh).tolist() == [3, 1]
    assert fshard.psum(torch.tensor(2**60 + 1), mesh).item() == 3 * (2**60 + 1)
    assert fshard.psum(torch.tensor(7, dtype=torch.int16), mesh).item() == 21
    assert fshard.pmean(torch.tensor(mesh.rank**2), mesh).item() == pytest.approx(5 / 3)
    with refused("3 equal parts"):
        fshard.psum_scatter(torch.ones(4), mesh)
    with refused("not a permutation"):
        fshard.ppermute(torch.ones(4), mesh, [(0, 1), (2, 1)])


@on_both("sockets 3", slow("c10d 3"), slow(4))
def test_every_dtype_is_summed_by_one_rule_on_every_backend(mesh):
    """Adding 1 to 256 in bfloat16, or to 2048 in float16, would change nothing."""
    terms = {
        torch.bfloat16: (256, 1),
        torch.float16: (2048, 1),
        torch.float8_e4m3fn: (16, 1),
        torch.complex64: (1 + 2j, 3 - 1j),
        torch.complex128: (1 + 2j, 3 - 1j),
        torch.int16: (-300, 7),
        torch.uint16: (40_000, 7),
        torch.uint32: (2**31, 7),
        torch.uint64: (2**62, 7),
    }
    for (dtype, (large, small)), mode in itertools.product(terms.items(), MODES):
        total = torch.tensor(large + small * (mesh.size - 1)).to(dtype).item()
        for holder in (0, mesh.size - 1):
            x = torch.tensor([large if mesh.rank == holder else small] * mesh.size).to(dtype)
            for collective, count in ((fshard.psum, mesh.size), (fshard.psum_scatter, 1)):
                found = mode(collective)(x, mesh)
                assert (found.dtype, found.tolist()) == (dtype, [total] * count)


@on_both("sockets 3", quick=3)
def test_a_partial_permutation_may_be_a_meshs_first_collective(mesh):
    received = fshard.ppermute(torch.full((2,), mesh.rank + 1.0), mesh, [(0, 1)])
    assert received.tolist() == [mesh.rank == 1] * 2


@on_both("sockets 3", quick=3)
def test_all_to_all_of_rows_and_of_columns(mesh):
    def on_rows(dim):
        return (
            lambda x, mesh: fshard.all_to_all(
                x.t() if dim else x.contiguous(), mesh, split_dim=dim
            ),
            lambda xs, r: torch.cat([(x.t() if dim else x).chunk(3, dim)[r] for x in xs]),
        )

    for ours, reference in (on_rows(0), on_rows(1)):
        check_collective(mesh, ours, reference)


@on_both("2x2")
def test_shapes_may_differ_between_the_lines_of_a_submesh(mesh):
    x = torch.ones(1 + mesh["replicate"].rank)
    for mode in MODES:
        close(mode(fshard.psum)(x, mesh["shard"]), 2 * x)


@on_both(slow(2), "2x2")
def test_replicas_share_the_draws_of_a_map(mesh):
    sharded = fshard.shard(mlp(), mesh)
    torch.manual_seed(mesh.rank)
    for mode in MODES:
        noise = fshard.gather(mode(lambda p: fshard.tree.map(torch.randn_like, p))(sharded))
        assert noise["gain"] != 0
        fshard.shard(noise, mesh)  # This raises if ranks differ.


@on_both(2)
def test_aux_stays_per_rank_and_an_unused_parameter_gets_zeros(mesh):
    params, xs = mlp() | {"unused": randn(3, seed=0)}, batches(mesh)

    def loss(p, x):
        return mlp_loss(p, x), {"own": x.sum(), "label": "text"}

    for mode in MODES:
        gradient = mode(fshard.value_and_grad(fshard.fsdp(loss), has_aux=True))
        (value, aux), grads = gradient(fshard.shard(params, mesh), xs[mesh.rank])
        close((value, grads), autograd(over(mlp_loss, xs), params))
        assert aux == {"own": xs[mesh.rank].sum(), "label": "text"}
        assert not aux["own"].requires_grad and not value.requires_grad


def test_bad_losses_and_arguments_are_refused():
    x = torch.ones(2)
    with refused("floating scalar", r"\(2,\)"):
        fshard.grad(lambda x: x)(x)
    with refused("pair"):
        fshard.grad(torch.sum, has_aux=True)(x)
    with refused('"ids"', "int64"):
        fshard.grad(lambda t: t["x"].sum())({"x": x, "ids": x.long()})
    with refused("argnums is 1"):
        fshard.grad(torch.sum, argnums=1)(x)
