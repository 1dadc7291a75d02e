"""The Transparency law on random functions, trees, transform stacks and schedules."""

import dataclasses
import math
import random
from unittest import mock

import optree
import pytest
import torch

import fshard
from fshard import optim
from fshard.distributed.transport import shared_memory

from support.budgets import least
from support.oracle import autograd, close, randn
from support.pool import long, on, slow
from support.samples import random_rule

F = torch.nn.functional
WIDTH = 5


def written_view(h, g, w, b):
    y = h * 1
    y[:, 1:3].mul_(b[:2]).add_(g[:, :2])
    return y


def stopped(h, g, w, b):
    with torch.no_grad():
        features = (g @ w + b).tanh()
    return h * features


def changed_copy(h, g, w, b):
    w = w.clone()
    first = h @ w.detach().clone()
    w[0] += b
    return (first + g @ w).tanh()


def masked(h, g, w, b):
    picked = h[g > 0]
    return h + picked.square().sum().tanh() * b


STEPS = [
    lambda h, g, w, b: F.linear(h, w, b).tanh(),
    lambda h, g, w, b: (h @ w).sin() + g,
    lambda h, g, w, b: F.silu(h @ w.t().contiguous()[:, :WIDTH]).relu_(),
    lambda h, g, w, b: F.layer_norm(h + g.cos(), (WIDTH,), b, w[1]),
    lambda h, g, w, b: F.dropout(h, 0.3) + b,
    lambda h, g, w, b: h + torch.rand_like(h) * w.diagonal(),
    lambda h, g, w, b: h * w.flatten().split(WIDTH)[2] + w.square().mean(),
    lambda h, g, w, b: (h[:, None] @ w.expand(h.shape[0], -1, -1))[:, 0].softmax(-1),
    lambda h, g, w, b: (h.float() @ w.float()).to(h.dtype).tanh(),
    lambda h, g, w, b: F.embedding(torch.arange(h.shape[0]) % WIDTH, w) * h,
    lambda h, g, w, b: torch.cat([h, g], 1).sort(1).values[:, ::2] * b,
    lambda h, g, w, b: (h @ (w + w.t() * b)).tanh(),
    *(written_view, stopped, changed_copy, masked),
]


def random_loss(pick, count):
    """A loss of `count` layers and a batch, given how to wrap its marked blocks."""

    def random_step():
        return pick.choice(STEPS), pick.randrange(count), pick.randrange(count), pick.randrange(9)

    blocks = [
        (pick.random() < 0.5, [random_step() for _ in range(pick.randint(1, 3))])
        for _ in range(pick.randint(1, 5))
    ]

    def loss(params, x, wrap=lambda f: f):
        layers = params["layers"]
        seen = [x.to(layers[0]["w"].dtype) * params["gain"]]
        for marked, steps in blocks:

            def block(layers, seen, steps=steps):
                seen = list(seen)
                for step, i, j, back in steps:
                    seen.append(
                        step(seen[-1], seen[back % len(seen)], layers[i]["w"], layers[j]["b"])
                    )
                return seen[-1]

            seen.append((wrap(block) if marked else block)(layers, seen))
        return seen[-1].square().mean().double()

    return loss


def check(mesh, seed, folder):
    pick = random.Random(seed)
    count, microbatches = pick.randint(1, 4), pick.choice([0, 0, 1, 2, 3])
    layers = [
        {"w": randn(WIDTH, WIDTH, seed=seed + i) / 2, "b": randn(WIDTH, seed=seed - i)}
        for i in range(count)
    ]
    params, loss = {"layers": layers, "gain": randn(seed=seed)}, random_loss(pick, count)
    rows = [max(microbatches, 1) * pick.randint(1, 3) for _ in range(mesh.size)]
    xs = [randn(n, WIDTH, seed=seed + rank) for rank, n in enumerate(rows)]
    cast = pick.choice(["none", "none", "inside", "outside"])

    def objective(p):
        p = p if cast == "none" else optree.tree_map(torch.Tensor.float, p)
        total = 0
        for rank, x in enumerate(xs):
            torch.manual_seed(rank)
            pieces = x.chunk(max(microbatches, 1))
            total = total + sum(loss(p, piece) for piece in pieces) / len(pieces)
        return total / len(xs)

    value, grads = autograd(objective, params)
    expected = optree.tree_map(lambda w, g: w - 0.5 * g, params, grads), value

    def f(p, x):
        return loss(p, x, fshard.remat)

    f = fshard.fsdp(fshard.cast(f, torch.float32) if cast == "inside" else f)
    f = fshard.offload(fshard.cast(f, torch.float32) if cast == "outside" else f)
    dynamic = (lambda path, x: [0] if path == "2" else []) if pick.random() < 0.1 else None
    if microbatches:
        gradient = fshard.accumulate(f, microbatches, reduce=pick.choice(["each", "once"]))
    elif dynamic or pick.random() < 0.5:
        gradient = fshard.value_and_grad(f)
    else:

        def gradient(p, x):
            grads, value = torch.func.grad_and_value(f)(p, x)
            return fshard.pmean(value, mesh), grads

    sgd = optim.sgd(0.5, momentum=pick.choice([0, 0.9]))

    def step(p, moments, x):
        value, grads = gradient(p, x)
        return sgd.step(p, grads, moments)[0], value

    schedule = fshard.Schedule(
        prefetch=pick.choice([0, 1, 3, math.inf]),
        bucket_bytes=pick.choice([0, 100, 250, 500, math.inf]),
        keep_bytes=pick.choice([0, 0, 250, math.inf]),
    )
    options = {"donate": pick.choice([(), (0, 1)]), "dynamic": dynamic}
    p = fshard.shard(params, mesh, rule=random_rule(seed, mesh) if pick.random() < 0.5 else None)
    rests = [lambda t: t, lambda t: t, fshard.to_host, lambda t: fshard.to_disk(t, folder)]
    p["layers"] = [pick.choice(rests)(layer) for layer in p["layers"]]
    if seed % 3 == 0:
        memory = least(step, p, sgd.init(p), xs[mesh.rank], schedule=schedule, **options)
        schedule = dataclasses.replace(schedule, memory=fshard.pmax(memory, mesh).item())
    jitted, draws = fshard.jit(step, schedule=schedule, **options), []
    for run in (step, jitted):
        torch.manual_seed(mesh.rank)
        # Some steps work in float32, where another order of summation shows.
        close(run(p, sgd.init(p), xs[mesh.rank]), expected, 2e-5)
        draws.append(torch.rand(()))
    assert draws[0] == draws[1]


@pytest.mark.parametrize("count", [4, long(150)])
@on(slow(1), 2, slow("sockets 3"), slow("c10d 3"), long(4), slow("2x2"))
def test_jit_follows_eager_follows_one_process(mesh, count, tmp_path):
    first = 1000 * (mesh.size + len(mesh.axes) ** 2)
    for seed in range(first, first + count):
        try:
            # Every other program sends all but its smallest collectives over sockets.
            with mock.patch.object(
                shared_memory, "MOST_BYTES", 100 if seed % 2 else shared_memory.MOST_BYTES
            ):
                check(mesh, seed, tmp_path)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
