"""Small models, and their results in plain PyTorch in one process."""

import collections
import contextlib
from unittest import mock

import optree
import pytest
import torch

import fshard

from support import pool

F64 = torch.float64


def randn(*shape, seed, dtype=F64):
    """The same numbers on every device. They are put on that of the running test's mesh."""
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=F64)
    return drawn.to(dtype).to(pool.DEVICE)


def close(ours, expected, tolerance=1e-10):
    """Asserts that a tree, once gathered, has the expected values, shapes and dtypes."""
    both = optree.tree_map(
        lambda x: x.cpu() if torch.is_tensor(x) else x, (fshard.gather(ours), expected)
    )
    torch.testing.assert_close(*both, rtol=tolerance, atol=tolerance)


def refused(*words):
    """Expects an error of ours whose message matches each pattern, in any order."""
    return pytest.raises(
        fshard.FshardError, match="(?s)" + "".join(f"(?=.*(?:{w}))" for w in words)
    )


def eager(f, **_):
    return f


MODES = (eager, fshard.jit)


def lazy(f, **schedule):
    """With buckets of about one small layer, unless `schedule` says otherwise."""
    return fshard.fsdp(f, lazy=fshard.Schedule(**{"bucket_bytes": 240} | schedule))


def mlp(depth=3, width=5, seed=0, dtype=F64):
    layers = [
        {
            "w": randn(width, width, seed=seed + i, dtype=dtype) / width**0.5,
            "b": randn(width, seed=seed + 100 + i, dtype=dtype),
        }
        for i in range(depth)
    ]
    return {"layers": layers, "gain": torch.tensor(0.75, dtype=dtype, device=pool.DEVICE)}


def layer(p, x):
    return torch.tanh(torch.nn.functional.linear(x.to(p["w"].dtype), p["w"], p["b"]))


def mlp_loss(params, x):
    for p in params["layers"]:
        x = layer(p, x)
    return (params["gain"] * x).square().mean()


def batches(mesh, rows=4, width=5, seed=0, dtype=F64):
    """Every rank's batch."""
    return [randn(rows, width, seed=1000 + 10 * seed + r, dtype=dtype) for r in range(mesh.size)]


def over(loss, xs):
    """The objective that the ranks share: the mean of `loss` over their batches."""
    return lambda params, *rest: sum(loss(params, x, *rest) for x in xs) / len(xs)


def autograd(objective, params):
    """The value and gradient of `objective`, by `backward`."""
    leaves = optree.tree_map(lambda x: x.detach().clone().requires_grad_(), params)
    value = objective(leaves)
    value.backward()
    grads = optree.tree_map(lambda x: torch.zeros_like(x) if x.grad is None else x.grad, leaves)
    return value.detach(), grads


def dot(a, b):
    return sum((x * y).sum() for x, y in zip(*map(optree.tree_leaves, (a, b)), strict=True))


def paths(plan, kind, backward=None):
    """The leaves that a plan's collectives of one kind carry, in order."""
    chosen = [c for c in plan.collectives if c.kind == kind and backward in (None, c.backward)]
    return [path for c in chosen for path in c.paths]


def planned(params, ranks=4, device="cpu"):
    return fshard.shard(params, fshard.abstract_mesh({"shard": ranks}, device=device))


@contextlib.contextmanager
def recordings():
    """Counts how often each `jit` function is recorded within."""
    jitted, counts = type(fshard.jit(abs)), collections.Counter()

    def make(self, *args, real=jitted._make):
        counts[self] += 1
        return real(self, *args)

    with mock.patch.object(jitted, "_make", make):
        yield counts


def counted(f, **options):
    """`jit(f)`, and a list with an entry for each recording."""
    jitted, recordings = fshard.jit(f, **options), []
    make = jitted._make
    jitted._make = lambda *args: recordings.append(1) or make(*args)
    return jitted, recordings
