"""Random tensor-parallel models, each broken by one random edit, under the check of axes.

    make test-long ARGS="tests/axes/test_random_mistakes.py -s"

A model is a list of steps. An edit counts as a mistake if the model, run without `jit`, then loses
the loss or the gradients that it has in one process. The edits know nothing of the check's rules.
"""

import collections
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fshard

from support import pool
from support.oracle import randn

ROWS, WIDTH, HEAD, WORDS = 6, 4, 2, 10


class G(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mesh):
        return fshard.psum(x, mesh)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent, None


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mesh):
        ctx.mesh = mesh
        return x.clone()

    @staticmethod
    def backward(ctx, cotangent):
        return fshard.psum(cotangent, ctx.mesh), None


def own(c, ids, table):
    ids = ids - c.tp.rank * len(table)
    ours = (ids >= 0) & (ids < len(table))
    return ids * ours, ours


def look_up(c, w, ids):
    ids, ours = own(c, ids, w)
    return F.embedding(ids, w) * ours[:, None]


def attend(c, w, x):
    heads = x.unflatten(-1, (-1, HEAD)).transpose(0, 1)
    return ((heads @ heads.mT).softmax(-1) @ heads).transpose(0, 1).flatten(1)


def save(c, w, x):
    c.saved = x
    return x


def sums_of_logits(c, w, x):
    ids, ours = own(c, c.labels, x.T)
    return torch.stack([x.exp().sum(-1), x.gather(-1, ids[:, None])[:, 0] * ours])


STEPS = {
    "look up": look_up,
    "save": save,
    "residual": lambda c, w, x: x + c.saved,
    "norm": lambda c, w, x: F.layer_norm(x, x.shape[-1:]),
    "gain": lambda c, w, x: x * w,
    "bias": lambda c, w, x: x + w,
    "column": lambda c, w, x: F.linear(x, w),
    "row": lambda c, w, x: torch.einsum("th,hw->tw", x, w),
    "head": lambda c, w, x: x @ w.T,
    "gelu": lambda c, w, x: F.gelu(x),
    "gate": lambda c, w, x: x * x.sigmoid(),
    "attend": attend,
    "dropout": lambda c, w, x: fshard.seeded(F.dropout)(c.key, x, 0.3),
    "own rows": lambda c, w, x: x.chunk(c.tp.size)[c.tp.rank],
    "sums of logits": sums_of_logits,
    "cross-entropy": lambda c, w, x: (x[0].log() - x[1]).mean(),
    "square": lambda c, w, x: x.square().mean(),
    "psum": lambda c, w, x: fshard.psum(x, c.tp),
    "psum_scatter": lambda c, w, x: fshard.psum_scatter(x, c.tp),
    "all_gather": lambda c, w, x: fshard.all_gather(x, c.tp),
    "all_gather columns": lambda c, w, x: fshard.all_gather(x, c.tp, dim=-1),
    "pmean": lambda c, w, x: fshard.pmean(x, c.tp),
    "pmax": lambda c, w, x: fshard.pmax(x, c.tp),
    "g": lambda c, w, x: G.apply(x, c.tp),
    "f": lambda c, w, x: Copy.apply(x, c.tp),
    "unseeded dropout": lambda c, w, x: F.dropout(x, 0.3),
    "dropout by rank": lambda c, w, x: fshard.seeded(F.dropout)(c.key + c.tp.rank, x, 0.3),
    "times the size": lambda c, w, x: x * c.tp.size,
    "over the size": lambda c, w, x: x / c.tp.size,
    "first rows": lambda c, w, x: x.chunk(c.tp.size)[0],
    "rank 0 alone": lambda c, w, x: x * (c.tp.rank == 0),
}
COLLECTIVES = ("psum", "psum_scatter", "all_gather", "all_gather columns")


def random_model(rng):
    """The names of its steps."""
    by_rows = rng.random() < 0.3  # Sequence parallelism.
    enter, leave = (["all_gather"], ["psum_scatter"]) if by_rows else ([], ["psum"])
    maybe = lambda step: [step] * rng.randrange(2)  # noqa: E731
    steps = ["look up", "psum", *maybe("dropout"), *["own rows"] * by_rows]
    for _ in range(rng.randint(1, 2)):
        inner = ["column", rng.choice(["gelu", "gate", "attend"]), "row"]
        steps += ["save", "norm", *maybe("gain"), *enter, *inner, *leave, *maybe("bias")]
        steps += [*([] if by_rows else maybe("dropout")), "residual"]
    heads = ["sums of logits", "psum", "cross-entropy"], ["all_gather columns", "square"]
    return [*steps, "norm", *enter, "head", *rng.choice(heads)]


def edited(rng, steps):
    """The kind of edit, and the steps as pairs of a name and the place of its weight."""
    steps = list(zip(steps, range(len(steps)), strict=True))
    at = rng.choice([i for i, (name, _) in enumerate(steps) if name in COLLECTIVES])
    anywhere = rng.randrange(1, len(steps))
    draws = [i for i, (name, _) in enumerate(steps) if name == "dropout"]
    kinds = ["dropped", "moved", "moved", "replaced", "added", "f or g", "batch", "factor", "rank"]
    kind = rng.choice(kinds + ["draw"] * bool(draws))
    if kind == "dropped":
        del steps[at]
    elif kind == "moved":
        steps.insert(max(at + rng.choice([-2, -1, 1, 2, 3]), 1), steps.pop(at))
    elif kind == "replaced":
        steps[at] = rng.choice(["pmean", "pmax", "own rows", *COLLECTIVES]), None
    elif kind == "f or g" and steps[at][0] == "psum" and rng.randrange(2):
        steps[at] = "g", None
    elif kind == "draw":
        steps[rng.choice(draws)] = rng.choice(["unseeded dropout", "dropout by rank"]), None
    elif kind == "rank" and ("own rows" in dict(steps)) and rng.randrange(2):
        steps = [("first rows" if name == "own rows" else name, i) for name, i in steps]
    elif kind != "batch":
        added = {"added": ["psum", "pmean"], "f or g": ["f"], "rank": ["rank 0 alone"]}
        added["factor"] = ["times the size", "over the size"]
        steps.insert(anywhere, (rng.choice(added[kind]), None))
    return kind, steps


def weights_for(steps):
    shapes = dict.fromkeys(["column", "row"], (8, WIDTH)) | {"gain": (WIDTH,), "bias": (WIDTH,)}
    shapes |= dict.fromkeys(["look up", "head"], (WORDS, WIDTH))
    return {str(i): randn(*shapes[x], seed=i) / 2 for i, x in enumerate(steps) if x in shapes}


def outcome(mesh, seed):
    """The kind of edit and what became of it. The model must run before the edit."""
    rng, tp, alone = random.Random(seed), mesh["replicate"], mesh["shard"]
    names = random_model(rng)
    weights = weights_for(names)
    right, (kind, broken) = list(zip(names, range(len(names)), strict=True)), edited(rng, names)
    ids = torch.tensor([[rng.randrange(WORDS) for _ in range(ROWS)] for _ in range(3)])
    batch = {"ids": ids[0], "labels": ids[1], "key": torch.tensor(seed)}
    other = batch | {rng.choice(["ids", "labels"]): ids[2]} if tp.rank else batch

    def run(steps, batch, line=tp, mode=lambda f: f):
        def loss(w, batch):
            c, x = SimpleNamespace(**batch, tp=line), batch["ids"]
            for name, place in steps:
                x = STEPS[name](c, w.get(str(place)), x)
            return x

        split = {"replicate": 0} if line is tp else {}
        params = fshard.shard(weights, mesh, rule=lambda _, w: split if w.ndim > 1 else {})
        torch.manual_seed(mesh.rank)
        step = mode(fshard.value_and_grad(fshard.fsdp(loss, local="replicate")))
        value, grads = fshard.gather(step(params, batch))
        return torch.cat([value[None], *(x.flatten() for x in grads.values())])

    expected = run(right, batch, alone)
    torch.testing.assert_close(run(right, batch, mode=fshard.jit), expected)
    batch = other if kind == "batch" else batch
    try:
        is_wrong = not torch.allclose(run(broken, batch), expected)
    except (RuntimeError, IndexError, fshard.FshardError):
        return kind, "fails anyway"
    try:
        run(broken, batch, mode=fshard.jit)
    except fshard.FshardError as error:
        assert "fshard.varying" in str(error)
        return kind, "caught" if is_wrong else "refused though right"
    return kind, "missed" if is_wrong else "harmless"


def outcomes(mesh, seeds):
    return [outcome(mesh, seed) for seed in seeds]


@pytest.mark.parametrize("seeds, least", [pool.slow(range(10), 0.5), pool.long(range(120), 0.6)])
def test_most_mistakes_are_caught_and_no_unedited_model_is_refused(seeds, least):
    found, *others = pool.run("threads 2x1", outcomes, seeds)
    assert others == [found]
    counts = collections.Counter(found)
    for kind in sorted({kind for kind, _ in found}):
        print(kind, {what: n for (one, what), n in counts.items() if one == kind})
    totals = collections.Counter(what for _, what in found)
    print(dict(totals))
    assert totals["caught"] >= least * (totals["caught"] + totals["missed"])
