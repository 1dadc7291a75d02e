"""Where the plan starts and awaits collectives on plain tensors."""

import random

import pytest
import torch

import fshard
from fshard.plan.passes.overlap import MOST_IN_FLIGHT

from support.oracle import close, randn
from support.pool import long, on_both, slow

MESH, X = fshard.abstract_mesh({"shard": 2, "tp": 2}), torch.ones(4, 4)
TP, PRODUCT = MESH["tp"], 2 * 4**3


def hidden(f, *args):
    """For each plain collective: whether it is in backward, and the products during its flight."""
    plan = fshard.jit(f).plan(*args)
    flops = [step.flops for step in plan._steps]
    plain = (c for c in plan.collectives if not c.paths)
    return [(c.backward, sum(flops[c.start : c.wait]) // PRODUCT) for c in plain]


def test_a_collective_covers_the_work_between_its_operand_and_its_first_use():
    def f(x):
        y = x @ x
        earlier = x @ x.T
        total = fshard.psum(y.T, TP).T[None]
        return total + earlier @ x @ x

    assert hidden(f, X) == [(False, 3)]


def test_a_write_to_the_operand_or_a_check_bounds_the_flight():
    def written(x):
        y = x.sin()
        y.add_(x @ x)
        total = fshard.psum(y, TP)
        y.add_(x @ x)
        return total + y @ x

    def checked(x):
        y = x @ x
        fshard.debug(len, x)
        return fshard.psum(x, TP) + y

    assert hidden(written, X) == [(False, 1)] and hidden(checked, X) == [(False, 0)]


def test_a_weights_gradient_hides_the_all_reduce_of_its_inputs():
    def loss(w, x):
        for up, down in w:
            x = x + fshard.psum((x @ up).sin() @ down, TP)
        return x.square().sum()

    weights = [[torch.ones(8, 4) for _ in range(2)] for _ in range(3)]
    params = fshard.shard(weights, MESH, rule=lambda *_: {"tp": 0, "shard": 1})
    found = hidden(fshard.grad(fshard.fsdp(loss, local="tp")), params, X)
    assert [products for backward, products in found if backward] == [0, 2, 2]


def test_only_a_few_are_in_flight():
    plan = fshard.jit(lambda x: [fshard.all_gather(x, TP) for _ in range(9)]).plan(X)
    flights = [(c.start, c.wait) for c in plan.collectives]
    assert max(sum(a <= at < b for a, b in flights) for at, _ in flights) == MOST_IN_FLIGHT


def program(seed, mesh):
    """The same collectives on every rank, among work and writes that differ by rank."""
    collectives = [
        lambda y: fshard.pmean(y, mesh),
        lambda y: fshard.ppermute(y, mesh, [(0, 1), (1, 0)]),
        lambda y: fshard.all_gather(y, mesh)[1:4],
        lambda y: fshard.psum_scatter(y.repeat(2, 1), mesh),
    ]

    def f(w, x):
        shared, own = random.Random(seed), random.Random(f"{seed} {mesh.rank}")
        values = [x @ w, x.cos() @ w]
        for _ in range(8):
            for _ in range(own.randrange(4)):
                a, b = own.choice(values), own.choice(values)
                values.append(own.choice([lambda: (a @ b).tanh(), a.t, lambda: a + b])())
            operand = own.choice(values) * 1
            values.append(shared.choice(collectives)(operand))
            if own.random() < 0.5:
                values.append(operand.mul_(0.5))
        return sum(torch.dropout(y, 0.2, True).sin().sum() for y in own.sample(values, 5))

    return fshard.value_and_grad(fshard.fsdp(f))


@pytest.mark.parametrize("seeds", [range(2), slow(range(2, 12)), long(range(12, 60))])
@on_both(2)
def test_ranks_that_compute_different_things_keep_one_order(mesh, seeds):
    w, x = fshard.shard(randn(3, 3, seed=0), mesh), randn(3, 3, seed=1 + mesh.rank)
    for seed in seeds:
        step = fshard.seeded(program(seed, mesh))
        close(fshard.jit(step)(seed, w, x), fshard.gather(step(seed, w, x)))
