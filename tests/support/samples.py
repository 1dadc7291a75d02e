"""Trees, rules, collectives and blocks that several tests try."""

import random

import torch

import fshard

from support.oracle import layer, randn

SHAPES = [(), (2,), (1, 5), (5, 3), (0, 4), (4, 0), (8, 2), (3, 2, 5), (7,)]
DTYPES = [
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn),
    *(torch.int64, torch.int16, torch.uint8, torch.bool, torch.complex64),
]


def random_tree(seed, dtypes=DTYPES):
    pick = random.Random(seed)
    tree = {
        f"t{i}": (randn(*shape, seed=seed + i).abs() * 3).to(pick.choice(dtypes))
        for i, shape in enumerate(SHAPES)
    }
    return tree | {"turned": randn(3, 7, seed=1).t(), "stepped": randn(9, 6, seed=2)[::2, 1::2]}


def random_rule(seed, mesh):
    def rule(path, x):
        pick = random.Random(f"{seed} {path}")
        axes = [axis for axis, _ in mesh.axes if x.ndim and pick.random() < 0.7]
        return {axis: pick.randrange(-x.ndim, x.ndim) for axis in axes}

    return rule


def ring(n):
    return [(i, (i + 1) % n) for i in range(n) if i != 1]


COLLECTIVES = {
    "psum": (fshard.psum, lambda xs, r: sum(xs)),
    "pmean": (fshard.pmean, lambda xs, r: sum(xs) / len(xs)),
    "pmax": (fshard.pmax, lambda xs, r: torch.stack(xs).amax(0)),
    "all_gather": (fshard.all_gather, lambda xs, r: torch.cat(xs)),
    "all_gather on dim 1": (
        lambda x, mesh: fshard.all_gather(x, mesh, dim=1),
        lambda xs, r: torch.cat(xs, 1),
    ),
    "psum_scatter": (fshard.psum_scatter, lambda xs, r: sum(xs).chunk(len(xs))[r]),
    "all_to_all": (
        lambda x, mesh: fshard.all_to_all(x, mesh, split_dim=0, concat_dim=1),
        lambda xs, r: torch.cat([x.chunk(len(xs))[r] for x in xs], 1),
    ),
    "ppermute": (
        lambda x, mesh: fshard.ppermute(x, mesh, ring(mesh.size)),
        lambda xs, r: xs[r - 1] * ((r - 1) % len(xs) != 1),
    ),
}


def noisy_block(p, x):
    return x + torch.dropout(layer(p, x), 0.3, True).sin()


def stacked(block):
    def loss(params, x):
        for p in params["layers"]:
            x = block(p, x)
        return x.square().mean()

    return loss
