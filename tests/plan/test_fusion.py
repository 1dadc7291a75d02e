"""Under `compile=True` elementwise work is moved and computed again, and no value changes."""

import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fshard
from fshard.plan.analysis import dataflow
from fshard.plan.passes import fusion

from support.budgets import least
from support.oracle import autograd, close, over, randn
from support.pool import long, on, on_both, slow


def written_later(x, y, w):
    scratch = y.detach().clone()
    result = (x + scratch).float().sin().double()
    scratch.add_(1)
    return result @ w + scratch


STEPS = [
    lambda x, y, w: x @ w,
    lambda x, y, w: F.silu(x @ w) * (y @ w),
    lambda x, y, w: (x + y).tanh(),
    lambda x, y, w: (x.t().cos() * y).t(),
    lambda x, y, w: x.float().double() * x.square().mean(-1, keepdim=True).add(1).rsqrt() * w[0],
    lambda x, y, w: torch.cat([half.sin() for half in x.exp().chunk(2)]) * y,
    lambda x, y, w: (x * 2).add_(y).sin(),
    lambda x, y, w: torch.where(x > y, x.sin(), w * 2),
    lambda x, y, w: F.dropout(x.sin(), 0.25) * y.cos(),
    written_later,
]


def program(seed, remat):
    def loss(params, x):
        pick, values = random.Random(seed), [x]
        for w in params * 3:
            step = pick.choice(STEPS)
            step = remat(step) if pick.random() < 0.2 else step
            values.append(step(values[-1], pick.choice(values), w).clamp(-3, 3))
        return values[-1].square().mean()

    return loss


def check(mesh, seed):
    params = [randn(4, 4, seed=seed + i) for i in range(3)]
    xs = [randn(4, 4, seed=seed + 9 + rank) for rank in range(mesh.size)]

    def seeded(params, x):
        torch.manual_seed(seed)
        return program(seed, lambda f: f)(params, x)

    expected = autograd(over(seeded, xs), params)
    gradient = fshard.value_and_grad(fshard.fsdp(program(seed, fshard.remat)))
    arguments, schedule = (fshard.shard(params, mesh), xs[mesh.rank]), fshard.Schedule()
    if seed % 4 == 0:
        memory = least(gradient, *arguments, compile=True)
        schedule = fshard.Schedule(memory=fshard.pmax(memory, mesh).item())
    step = fshard.jit(gradient, compile=True, schedule=schedule)
    step.plan(*arguments)
    torch.manual_seed(seed)
    close(step(*arguments), expected, 1e-6)


@pytest.mark.parametrize("count", [12, long(200)])
@on_both(1, slow(2))
def test_random_programs_keep_their_values(mesh, count):
    """The regions run as they are, and every product ends one."""
    recomputed, cheapest = set(), fusion._cheapest

    def counted(*args):
        recomputed.update(again := cheapest(*args))
        return again

    with (
        mock.patch.object(dataflow, "_LARGE", 1),
        mock.patch.object(torch, "compile", lambda f, **_: f),
        mock.patch.object(fusion, "_cheapest", counted),
    ):
        for seed in range(count):
            try:
                check(mesh, seed)
            except Exception as error:
                error.add_note(f"The seed was {seed}.")
                raise
    assert len(recomputed) > count


@pytest.mark.slow
@on(1)
def test_inductor_gives_those_values_too(mesh):
    with mock.patch.object(dataflow, "_LARGE", 1):
        check(mesh, 1)


@on_both(2, quick=2)
def test_a_bucket_of_updates_follows_torch(mesh):
    params = [randn(n, 3, seed=n) for n in (1, 4, 5, 6)] + [randn(2, seed=0).float()]
    theirs = [w.clone().requires_grad_() for w in params]
    twin, adamw = (
        torch.optim.AdamW(theirs, 0.1, amsgrad=True),
        fshard.optim.adamw(0.1, amsgrad=True),
    )

    def loss(ws):
        return sum(w.sin().sum() for w in ws)

    def train(p, moments):
        grads, _ = fshard.optim.clip_by_global_norm(fshard.grad(fshard.fsdp(loss))(p), 1.0)
        return adamw.step(p, grads, moments)

    step, state = fshard.jit(train, donate=(0, 1)), (p := fshard.shard(params, mesh), adamw.init(p))
    for _ in range(3):
        state = step(*state)
        twin.zero_grad()
        loss(theirs).backward()
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        twin.step()
    close(state[0], [w.detach() for w in theirs], 1e-5)
