"""Random programs with aliases, writes in place, Python state and losses that differ by rank.

Each is right or refused. The oracle runs all ranks in one process, along a leading dim.
"""

import random
import re
from typing import Any, NamedTuple

import pytest
import torch

import fshard

from support.oracle import close, eager, randn
from support.pool import on, on_both

ALIASES = [lambda x: x, torch.detach, lambda x: x[..., :], lambda x: x.view(x.shape), torch.clone]


class Scene(NamedTuple):
    """What a step can reach. `twin` may share the memory of `table`."""

    table: torch.Tensor
    twin: torch.Tensor
    python: dict
    psum: Any


def written(s, h, g, keys):
    s.table[..., :2].add_(h.detach()[..., 2:].tanh())
    return h + s.table


def written_twin(s, h, g, keys):
    before = s.table.clone()
    s.twin.mul_(0.5)
    return h * (s.table - before + 1)


def own_write(s, h, g, keys):
    y = h * 1
    view = y[..., 1:]
    y.add_(g)
    return y + view.sum(-1, keepdim=True).sin()


STATEMENTS = [
    lambda s, h, g, keys: (h * g).tanh(),
    lambda s, h, g, keys: h + s.twin,
    lambda s, h, g, keys: h * s.python["scale"],
    lambda s, h, g, keys: h + next(keys["tensors"]),
    lambda s, h, g, keys: h * next(keys["numbers"]),
    *[lambda s, h, g, keys: s.psum(h.sin())] * 3,
    *(written, written_twin, own_write),
]


class Program:
    def __init__(self, seed, ranks):
        pick = random.Random(seed)
        self.seed, self.ranks, self.microbatches = seed, ranks, pick.choice([0, 0, 2, 3])
        self.body = [
            (pick.choice(STATEMENTS), pick.randrange(9), pick.randrange(9))
            for _ in range(pick.randint(1, 5))
        ]
        self.results = [pick.randrange(9) for _ in range(ranks)]
        self.twin, self.held = pick.choice(ALIASES + [torch.clone] * 5), pick.choice(ALIASES)
        self.scales = pick.choice([[2.0] * 3, [2.0] * 3, [2.0, 2.0, 3.0]])
        self.numbers = pick.choice([[1.0] * 15, [1.0] * 2 + [2.0] * 13, [*map(float, range(15))]])
        self.returns_twice, self.writes_argument = pick.random() < 0.3, pick.random() < 0.3
        self.donate, self.mode = pick.choice([(), 0, 1, (0, 1)]), pick.choice([eager, *[None] * 3])

    def scene(self, rank, psum):
        table = randn(self.ranks, 4, seed=self.seed)[rank].clone()
        return Scene(table, self.twin(table), {}, psum)

    def values(self, scene, w, x, keys):
        found = [w * x]
        for statement, i, j in self.body:
            found.append(statement(scene, found[i % len(found)], found[j % len(found)], keys))
        return [found[i % len(found)] for i in self.results]

    def keys(self, noise):
        return {"tensors": iter(noise), "numbers": iter(self.numbers)}

    def updated(self, total, w):
        return total.add_(w) if self.writes_argument else total + w


def expected(program, w, xs, noise):
    scene = program.scene(slice(None), lambda x: x.sum(0, keepdim=True).expand_as(x))
    total, history = torch.zeros_like(w), []
    for scene.python["scale"] in program.scales:
        w, keys, losses = w.detach().requires_grad_(), program.keys(noise), []
        for x in xs.unbind(1):
            values = program.values(scene, w, x, keys)
            loss = sum(value[rank].square().sum() for rank, value in enumerate(values))
            losses.append(torch.autograd.grad(loss / program.ranks, w)[0])
        old = w.detach(), total.clone()
        w = w.detach() - 0.01 * sum(losses) / len(losses)
        history.append((*old, w, (total := total + w), scene.table.clone()))
    return history


def check(mesh, seed):
    program, rank = Program(seed, mesh.size), mesh.rank
    w, noise = randn(4, seed=seed + 1), randn(15, 4, seed=seed + 2)
    xs = randn(mesh.size, max(program.microbatches, 1), 4, seed=seed + 3)
    history, scene = expected(program, w, xs, noise), program.scene(rank, None)
    scene = scene._replace(psum=lambda x: fshard.psum(x, mesh))

    def step(p, total, x, noise):
        keys = program.keys(noise)

        def loss(w, x):
            return program.values(scene, w, x[0], keys)[rank].square().sum()

        if program.microbatches:
            grads = fshard.accumulate(fshard.fsdp(loss), program.microbatches)(p, x)[1]
        else:
            grads = fshard.grad(fshard.fsdp(loss))(p, x)
        new = fshard.tree.map(lambda w, g: w - 0.01 * g, p, grads)
        return (
            new,
            new if program.returns_twice else None,
            program.updated(total, fshard.gather(new)),
        )

    frozen = len(set(program.scales)) > 1
    step = (program.mode or fshard.jit)(step, donate=program.donate, check=frozen)
    p, twice, total = fshard.shard(w, mesh), None, torch.zeros_like(w)
    for scene.python["scale"], (old, old_total, *want) in zip(program.scales, history, strict=True):
        held = twice or fshard.tree.map(program.held, p), program.held(total)
        p, twice, total = step(p, total, xs[rank], noise)
        close((p, total, scene.table), (*want[:2], want[2][rank]), 1e-8)
        close(held[0], old, 1e-8)
        if not program.writes_argument:
            close(held[1].clone(), old_total, 1e-8)


def right_of(mesh, seeds):
    right = 0
    for seed in seeds:
        try:
            check(mesh, seed)
            right += 1
        except fshard.FshardError as error:
            assert re.search("donate|Python state that has changed", str(error)), (seed, error)
        except Exception as error:
            error.add_note(f"The seed was {seed}.")
            raise
    return right


@on_both(2)
def test_a_few_programs_are_right_or_refused(mesh):
    assert right_of(mesh, range(20)) >= 8


@pytest.mark.long
@pytest.mark.parametrize("part", range(2))
@on(2, "sockets 3")
def test_2000_programs_are_right_or_refused(mesh, part):
    first = 1000 * mesh.size + 500 * part
    print(right := right_of(mesh, range(first, first + 500)), "of 500 are right")
    assert right >= 200
