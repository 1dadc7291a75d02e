"""Programs along a second axis: wrong ones are refused on every rank, and right ones are not."""

import inspect
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fshard
from fshard import all_gather, all_to_all, pmax, pmean, ppermute, psum, psum_scatter, varying
from fshard.distributed.connections import connections
from fshard.plan.axes.checksums import LAG

from support import pool
from support.oracle import MODES, close, randn, refused
from support.pool import long, on, on_both, slow
from support.simulator import streams

WIDTH, HIDDEN, WORDS = 4, 8, 6
SHAPES = {"up": (HIDDEN, WIDTH), "down": (HIDDEN, WIDTH), "words": (WORDS, WIDTH)}
SHAPES |= {"odd": (7, WIDTH), "stages": (2, WIDTH, WIDTH), "experts": (4, WIDTH, WIDTH)}
SHAPES |= {"conv": (HIDDEN, 6, 1), "gain": (WIDTH,), "router": (WIDTH, 4)}
WHOLE = ("gain", "router")


def set_up(mesh):
    """The weights, and what a program may use. `x` is equal along "tp", and `own` is not."""
    grid = fshard.make_mesh({"shard": mesh.size // 2, "tp": 2}, device=mesh.device.type)
    weights = {name: randn(*shape, seed=i) / 2 for i, (name, shape) in enumerate(SHAPES.items())}

    def rule(path, x):
        return {"shard": 0} if path in WHOLE else {"tp": 0, "shard": 1}

    line, tp = grid["shard"].rank, grid["tp"]
    ids = ((torch.arange(6) * 5 + line) % WORDS).to(mesh.device)
    data = {"x": randn(6, WIDTH, seed=20 + line), "own": randn(6, WIDTH, seed=30 + grid.rank)}
    data |= {"ids": ids, "own_ids": ids.roll(tp.rank), "key": torch.tensor(7 + 2 * line)}
    torch.manual_seed(grid.rank)
    return grid, fshard.shard(weights, grid, rule=rule), data


def gradient_of(program, grid, grad=fshard.value_and_grad):
    def loss(w, data):
        y = program(SimpleNamespace(**w, **data, tp=grid["tp"], grid=grid))
        return y.square().mean() if y.ndim else y

    return grad(fshard.fsdp(loss, local="tp"))


def hidden(c, x=None):
    return ((c.x if x is None else x) @ c.up.T).tanh()


def part(c, x=None):
    return hidden(c, x) @ c.down


def mlp(c, x=None):
    return psum(part(c, x), c.tp)


def dropped(key, x):
    return fshard.seeded(F.dropout)(key, x)


def looked_up(c, ids):
    ids = ids - c.tp.rank * len(c.words)
    ours = (ids >= 0) & (ids < len(c.words))
    return F.embedding(ids * ours, c.words) * ours[:, None]


def cross_entropy(c, ids, total=psum):
    logits, ids = c.x @ c.words.T, ids - c.tp.rank * len(c.words)
    logits = logits - pmax(logits.detach().amax(-1, keepdim=True), c.tp)
    ours = (ids >= 0) & (ids < logits.shape[-1])
    chosen = psum(logits.gather(-1, (ids * ours)[:, None])[:, 0] * ours, c.tp)
    return (total(logits.exp().sum(-1), c.tp).log() - chosen).mean()


def attention(c, heads, x=None, **options):
    q = ((c.x if x is None else x) @ c.up.T).view(1, 6, heads, -1).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(q, q, q, **options)
    return mixed.transpose(1, 2).reshape(6, -1) @ c.down


def last_stage(c, x):
    first, last = (torch.full((), c.tp.rank == at, device=x.device) for at in (0, 1))
    arrived = ppermute(F.dropout(x @ c.stages[0]).tanh(), c.tp, [(0, 1)])
    return torch.where(last, (torch.where(first, x, arrived) @ c.stages[0] - x).square().mean(), 0)


def shared_experts(c, x):
    gates = (x @ c.router).softmax(-1).chunk(2, -1)[c.tp.rank]
    return sum(gates[:, i, None] * (x @ w).tanh() for i, w in enumerate(c.experts))


class G(torch.autograd.Function):
    @staticmethod
    def forward(x, mesh):
        return psum(x, mesh)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mesh = inputs[1]

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent, None


class Sum(G):
    @staticmethod
    def backward(ctx, cotangent):
        return psum(cotangent, ctx.mesh), None


class Copy(Sum):
    """Megatron's f."""

    @staticmethod
    def forward(x, mesh):
        return x.clone()


class Gather(G):
    @staticmethod
    def forward(x, mesh):
        return all_gather(x, mesh, dim=-1)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent.chunk(2, -1)[ctx.mesh.rank], None


def hooked(c):
    x = c.x * c.gain
    x.register_hook(lambda cotangent: psum(cotangent, c.tp))
    return mlp(c, x)


def summed_in_place(c, total):
    y = torch.zeros_like(c.x)
    y[:3] += part(c)[:3]
    y.copy_(total(y, c.tp))
    return y.view(-1).exp()


def uneven_blocks_with_one_seed(c):
    def block():
        inner = varying(F.dropout(c.x @ c.odd.T), c.tp)
        return F.dropout(psum(inner @ c.odd, c.tp) + mlp(c))

    return fshard.seeded(block)(7)


BATCH, SEEDED, PSUM = "choosing the batch", "fshard.seeded", "fshard.psum"
WRONG = {
    "other batches": (BATCH, lambda c: mlp(c, c.own)),
    "other batches, normalized": (BATCH, lambda c: mlp(c, F.rms_norm(c.own, [WIDTH], c.gain))),
    "other batches, gathered": (BATCH, lambda c: all_gather(hidden(c, c.own), c.tp, dim=1)),
    "other batches, one head": (BATCH, lambda c: psum(attention(c, 1, c.own), c.tp)),
    "other batches, convolved": (
        BATCH,
        lambda c: all_gather(F.conv1d(c.own[None], c.conv), c.tp, dim=1),
    ),
    "other batches for experts": (BATCH, lambda c: psum(shared_experts(c, c.own), c.tp)),
    "other ids": (BATCH, lambda c: psum(looked_up(c, c.own_ids), c.tp)),
    "other labels": (BATCH, lambda c: cross_entropy(c, c.own_ids)),
    "other masks": (BATCH, lambda c: psum((hidden(c) * (c.own[:, :1] > 0)) @ c.down, c.tp)),
    "a slice by rank": ("all_gather", lambda c: mlp(c, c.x.chunk(2)[c.tp.rank])),
    "no gather of the sequence": ("all_gather", lambda c: mlp(c, psum_scatter(part(c), c.tp))),
    "dropout on the input": (SEEDED, lambda c: mlp(c, F.dropout(c.x))),
    "dropout on the sum": (SEEDED, lambda c: F.dropout(mlp(c))),
    "dropout on a partial sum": (SEEDED, lambda c: psum(F.dropout(part(c)), c.tp)),
    "noise on the input": (SEEDED, lambda c: mlp(c, c.x + torch.randn_like(c.x))),
    "a key for each rank": (SEEDED, lambda c: mlp(c, dropped(c.key + c.tp.rank, c.x))),
    "a seed for each rank": (SEEDED, lambda c: dropped(c.tp.rank, mlp(c))),
    "one seed after uneven blocks": (SEEDED, uneven_blocks_with_one_seed),
    "one mask for all blocks": (
        "rank to the key",
        lambda c: psum(dropped(c.key, hidden(c)) @ c.down, c.tp),
    ),
    "one mask for uneven blocks": (
        "rank to the key",
        lambda c: psum(dropped(7, c.x @ c.odd.T) @ c.odd, c.tp),
    ),
    "one mask for all heads": (
        "rank to the key",
        lambda c: psum(fshard.seeded(attention)(c.key, c, 2, dropout_p=0.5), c.tp),
    ),
    "no psum": (PSUM, lambda c: part(c)),
    "no psum between layers": (PSUM, lambda c: mlp(c, part(c))),
    "no psum after einsum": (PSUM, lambda c: torch.einsum("bh,hw->bw", hidden(c), c.down)),
    "no psum after attention": (PSUM, lambda c: mlp(c, c.x + attention(c, 2))),
    "no psum of the embedding": (PSUM, lambda c: mlp(c, looked_up(c, c.ids))),
    "no psum of the embedding, gathered": (
        PSUM,
        lambda c: all_gather(F.layer_norm(looked_up(c, c.ids), [WIDTH]), c.tp),
    ),
    "no psum of the experts": (PSUM, lambda c: shared_experts(c, c.x)),
    "no psum of a penalty": (PSUM, lambda c: mlp(c).sum() + c.up.square().sum()),
    "no psum of the normalizer": (PSUM, lambda c: cross_entropy(c, c.ids, lambda x, _: x)),
    "no psum in place": (PSUM, lambda c: summed_in_place(c, lambda x, _: x)),
    "a loss of some words": (PSUM, lambda c: F.cross_entropy(c.x @ c.words.T, c.ids % 3)),
    "only the last stage's loss": ("pipeline", lambda c: last_stage(c, c.x)),
    "psum after relu": (PSUM, lambda c: psum(part(c).relu(), c.tp)),
    "psum after a norm": (PSUM, lambda c: psum(F.layer_norm(part(c), [WIDTH]), c.tp)),
    "psum after the loss": (PSUM, lambda c: psum(F.mse_loss(part(c), c.x), c.tp)),
    "psum after a gate": (PSUM, lambda c: psum(part(c) * part(c), c.tp)),
    "psum after the bias": (PSUM, lambda c: psum(F.linear(hidden(c), c.down.T, c.gain), c.tp)),
    "psum after the residual": (PSUM, lambda c: psum(c.x + part(c), c.tp)),
    "psum of hidden units": (PSUM, lambda c: psum(hidden(c), c.tp)),
    "psum twice": ("Remove this", lambda c: psum(mlp(c), c.tp)),
    "psum over the other axis": (PSUM, lambda c: psum(part(c), c.grid["shard"])),
    "pmean for psum": (PSUM, lambda c: pmean(part(c), c.tp)),
    "pmax for psum": (PSUM, lambda c: pmax(part(c), c.tp)),
    "a norm of some units": (PSUM, lambda c: psum(F.rms_norm(hidden(c), [4]) @ c.down, c.tp)),
    "a softmax of some units": (PSUM, lambda c: psum(hidden(c).softmax(-1) @ c.down, c.tp)),
    "a mean of losses of some words": (
        "softmax",
        lambda c: pmean(F.cross_entropy(c.x @ c.words.T, c.ids % 3), c.tp),
    ),
    "a gather of softmaxes": (
        "softmax",
        lambda c: all_gather((c.x @ c.words.T).softmax(-1), c.tp, dim=1),
    ),
    "psum after a threshold": (PSUM, lambda c: psum(torch.where(part(c) > 0, part(c), 0), c.tp)),
    "g": ("Megatron", lambda c: G.apply(part(c), c.tp)),
    "f": ("Megatron", lambda c: mlp(c, Copy.apply(c.x * c.gain, c.tp))),
    "f and g": ("Megatron", lambda c: G.apply(part(c, Copy.apply(c.x * c.gain, c.tp)), c.tp)),
    "f as a hook": ("Megatron", hooked),
    "Megatron's gather": ("Megatron", lambda c: Gather.apply(hidden(c), c.tp)),
}


def ring_of_products(c):
    """All-gather and reduce-scatter, each as a ring that overlaps with the products."""
    ring = [(0, 1), (1, 0)]
    ours, theirs = part(c, c.own), part(c, ppermute(c.own, c.tp, ring))
    return ours + ppermute(theirs, c.tp, ring)


def dispatched(c):
    arrived = all_to_all(c.own, c.tp)
    chosen = (arrived @ c.router).softmax(-1)[:, :2]
    made = torch.einsum("te,tw,ewv->tv", chosen, arrived, c.experts).tanh()
    return all_to_all(F.dropout(made), c.tp)


def normalized_over_blocks(c):
    h = hidden(c)
    return psum((h * pmean(h.square().mean(-1, keepdim=True), c.tp).rsqrt()) @ c.down, c.tp)


def merged_softmaxes(c):
    logits = c.x @ c.words.T
    top = logits.amax(-1, keepdim=True)
    return all_gather((logits - top).exp().sum(-1, keepdim=True).log() + top, c.tp, dim=1)


def rescaled_softmaxes(c):
    logits = c.x @ c.words.T
    own = logits.logsumexp(-1, keepdim=True)
    share = (own - all_gather(own, c.tp, dim=1).logsumexp(-1, keepdim=True)).exp()
    return all_gather(logits.softmax(-1) * share, c.tp, dim=1)


def one_head_with_no_dim(c):
    q = c.x @ c.up.T
    return psum((q @ q.T).softmax(-1) @ q @ c.down, c.tp)


def mask_of_one_process(c):
    mask = fshard.seeded(torch.rand)(c.key, 6, HIDDEN, device=c.x.device) < 0.5
    return psum((hidden(c) * mask.chunk(2, 1)[c.tp.rank]) @ c.down, c.tp)


def offset_in_a_tensor(c):
    ids = c.ids - torch.tensor(c.tp.rank * 3, device=c.x.device)
    return psum(F.embedding(ids.clamp(0, 2), c.words) * ((ids >= 0) & (ids < 3))[:, None], c.tp)


def normalizer_from_each_ranks(c):
    ours = (c.x @ c.words.T).logsumexp(-1)
    top = pmax(ours.detach(), c.tp)
    return psum((ours - top).exp(), c.tp).log() + top


def rows_by_rank_after_halves(c):
    a, b = mlp(c).chunk(2, 0)
    return F.dropout(torch.cat([a * b, b]).chunk(2, 0)[c.tp.rank])


def pipeline_that_stacks_its_bubbles(c):
    first = torch.full((), c.tp.rank == 0, device=c.x.device)
    ticks = [dropped(7, c.own @ c.stages[0])]
    ticks.append(torch.where(first, c.own, ppermute(ticks[0], c.tp, [(0, 1)])) @ c.stages[0])
    return psum(torch.where(first, 0, torch.stack(ticks)[1:].square().mean()), c.tp)


def fused_gate(c):
    gate, up = (c.x @ c.up.T).chunk(2, -1)
    return psum((F.silu(gate) * up) @ c.down[:2], c.tp)


def branching(c):
    h = torch.cond(c.x.sum() > 0, torch.sin, torch.cos, (c.x @ c.up.T,))
    return psum(h @ c.down, c.tp)


def tangent(c):
    return torch.func.jvp(lambda x: mlp(c, x), (c.x,), (torch.ones_like(c.x),))[1]


def routed(c):
    (rows,) = ((c.x @ c.router).argmax(-1) // 2 == c.tp.rank).nonzero(as_tuple=True)
    return psum(torch.zeros_like(c.x).index_add(0, rows, (c.x[rows] @ c.experts[0]).relu()), c.tp)


def penalty_on_the_input(c):
    return pmean(torch.func.grad(lambda x: mlp(c, x).square().sum())(c.x), c.tp)


RIGHT = {
    "a normalizer from each rank's": normalizer_from_each_ranks,
    "rows by rank after halves": rows_by_rank_after_halves,
    "a pipeline that stacks its bubbles": pipeline_that_stacks_its_bubbles,
    "a fused gate": fused_gate,
    "a branch": branching,
    "a tangent": tangent,
    "routed experts": routed,
    "a penalty on the input": penalty_on_the_input,
    "a gather by padding": lambda c: psum(F.pad(hidden(c), (0, 4)).roll(4 * c.tp.rank, 1), c.tp),
    "a norm of each head": lambda c: psum(
        F.rms_norm(hidden(c).view(6, 2, 2), [2]).flatten(1) @ c.down, c.tp
    ),
    "a norm of the only head": lambda c: psum(
        F.rms_norm(hidden(c).view(6, 1, 4), [4]).flatten(1) @ c.down, c.tp
    ),
    "rounding by row": lambda c: psum((hidden(c) / hidden(c).amax(-1, True)) @ c.down, c.tp),
    "two convolutions": lambda c: psum(
        F.conv1d(F.conv1d(c.x[None], c.conv).relu(), c.conv.transpose(0, 1)), c.tp
    ),
    "an argmax over words": lambda c: c.x[all_gather((c.x @ c.words.T), c.tp, dim=1).argmax(-1)],
    "two layers": lambda c: mlp(c, F.rms_norm(c.x + mlp(c), [WIDTH], c.gain)),
    "uneven blocks": lambda c: mlp(c, psum((c.x @ c.odd.T).relu() @ c.odd, c.tp)),
    "heads": lambda c: psum(attention(c, 2) + attention(c, 1), c.tp),
    "one head with no dim": one_head_with_no_dim,
    "words": lambda c: cross_entropy(c, c.ids) + mlp(c, psum(looked_up(c, c.ids), c.tp)).sum(),
    "an offset in a tensor": offset_in_a_tensor,
    "sequence parallel": lambda c: psum_scatter(part(c, all_gather(c.own, c.tp)), c.tp) + c.own,
    "sequence parallel dropout": lambda c: F.dropout(psum_scatter(part(c), c.tp)),
    "dropout on own rows": lambda c: F.dropout(mlp(c).chunk(2)[c.tp.rank]),
    "own labels": lambda c: F.mse_loss(all_gather(hidden(c), c.tp, dim=1)[:, :4], c.own),
    "own features": lambda c: psum(c.own @ c.down, c.tp),
    "own scales": lambda c: psum((hidden(c) * c.own[0]) @ c.down, c.tp),
    "blocks gathered by hand": lambda c: F.dropout(c.own @ all_gather(c.up, c.tp).T),
    "seeded dropout": lambda c: dropped(c.key, mlp(c, dropped(c.key + 1, c.x))),
    "dropout on blocks": lambda c: psum(F.dropout(hidden(c)) @ c.down, c.tp),
    "a key for each block": lambda c: psum(dropped(c.key + c.tp.rank, hidden(c)) @ c.down, c.tp),
    "one process's mask": mask_of_one_process,
    "a share of the bias": lambda c: psum(F.linear(hidden(c), c.down.T, c.gain / 2), c.tp),
    "a bias on one rank": lambda c: psum(part(c) if c.tp.rank else part(c) + c.x, c.tp),
    "a bias times the rank": lambda c: psum(part(c) + c.gain * (c.tp.rank == 0), c.tp),
    "linear before the psum": lambda c: psum((part(c) * c.gain / 3) @ c.router, c.tp),
    "a mean times the size": lambda c: pmean(part(c), c.tp) * c.tp.size,
    "a gather for a sum": lambda c: all_gather(part(c)[None], c.tp).sum(0).relu(),
    "a sum after the psum": lambda c: psum(hidden(c).exp(), c.tp).sum(-1).log(),
    "a total over a count": lambda c: psum(mlp(c).sum(), c.grid) / psum(6, c.grid),
    "a penalty": lambda c: mlp(c).sum() + psum(c.up.square().sum(), c.tp),
    "a norm over the blocks": normalized_over_blocks,
    "merged softmaxes": merged_softmaxes,
    "rescaled softmaxes": rescaled_softmaxes,
    "in place": lambda c: summed_in_place(c, psum),
    "shared experts": lambda c: psum(shared_experts(c, c.x), c.tp),
    "dispatched experts": dispatched,
    "a pipeline with own inputs": lambda c: psum(last_stage(c, c.own), c.tp),
    "a ring of products": ring_of_products,
    "a Function with its adjoint": lambda c: Sum.apply(part(c), c.tp),
    "remat": lambda c: fshard.remat(lambda x: mlp(c, mlp(c, x)))(c.x * c.gain),
    "checkpoint": lambda c: checkpoint(lambda x: mlp(c, mlp(c, x)), c.x, use_reentrant=False),
    "reentrant": lambda c: checkpoint(lambda x: mlp(c, x), c.x * c.gain, use_reentrant=True),
    "vmap": lambda c: torch.vmap(lambda row: mlp(c, row))(c.x),
    "an ensemble": lambda c: varying(c.own @ c.stages[0], c.tp),
    "varying batches": lambda c: mlp(c, varying({"x": c.own, "n": 3}, c.tp)["x"]),
    "varying under vmap": lambda c: torch.vmap(lambda row: varying(part(c, row), c.grid))(c.own),
    "varying draws": lambda c: varying(F.dropout(mlp(c)), c.tp),
    "varying in a gradient": lambda c: mlp(
        c, torch.func.grad(lambda x: varying(x, c.tp).sin().sum())(c.own)
    ),
}


def error_of(step, *args):
    try:
        step(*args)
    except fshard.FshardError as error:
        return str(error)
    return ""


TABLES = pytest.mark.parametrize(
    "world, every",
    [("threads 2", 7), slow(2, 1), slow("sim 2", 7), long("2x2", 1), long("sim 2", 1)],
)
"""The cheaper cases take every seventh program."""


def check_wrong(mesh, every):
    grid, params, data = set_up(mesh)
    wrong = dict(WRONG)
    if grid["shard"].size > 1:
        wrong["psum over both axes"] = r'only mesh\["tp"\]', lambda c: psum(part(c), c.grid)
    assert len(wrong) >= 50
    missed = {}
    for name, (remedy, program) in list(wrong.items())[::every]:
        said = error_of(fshard.jit(gradient_of(program, grid)), params, data)
        if not re.match(rf'.*test_safe_axes.py:\d+: (?=.*"tp")(?=.*{remedy}).*varying', said):
            missed[name] = said
    assert not missed, missed


def check_right(mesh, every):
    grid, params, data = set_up(mesh)
    alarms = {}
    for name, program in list(RIGHT.items())[::every]:
        step, found = gradient_of(program, grid), []
        for mode in MODES:
            torch.manual_seed(grid.rank)
            if said := error_of(lambda: found.append(mode(step)(params, data))):
                alarms[name] = said
        close(found[-1], fshard.gather(found[0]))
    assert not alarms, alarms


@TABLES
def test_wrong_programs_are_refused_on_every_rank_with_a_line_and_a_remedy(world, every):
    pool.run(world, check_wrong, every)


@TABLES
def test_right_programs_run_as_they_do_without_jit(world, every):
    pool.run(world, check_right, every)


@on(2)
def test_the_line_is_that_of_the_mistake_and_varying_waives_only_its_own_result(mesh):
    grid, params, data = set_up(mesh)

    def program(c):
        y = part(c)
        fshard.debug(len, varying(y, c.tp))
        y = varying(y, c.grid["shard"]).relu()
        return psum(y, c.tp)

    first, made = (inspect.getsourcelines(f)[1] for f in (program, part))
    with refused(rf"py:{first + 3}: relu", rf"made at \S+py:{made + 1}\."):
        fshard.jit(gradient_of(program, grid))(params, data)
    with refused("varying takes a mesh"):
        varying(data, "tp")


@on(slow("threads 2"), long("2x2"))
def test_every_way_to_take_a_gradient_is_checked(mesh):
    grid, params, data = set_up(mesh)
    budget = fshard.Schedule(memory=2**20)
    ways = {
        "torch": lambda f: fshard.jit(gradient_of(f, grid, torch.func.grad)),
        "remat": lambda f: fshard.jit(gradient_of(f, grid, lambda g: fshard.grad(fshard.remat(g)))),
        "budget": lambda f: fshard.jit(gradient_of(f, grid), schedule=budget),
        "accumulate": lambda f: fshard.jit(gradient_of(f, grid, lambda g: fshard.accumulate(g, 3))),
        "dynamic": lambda f: fshard.jit(gradient_of(f, grid), dynamic=lambda _, x: [0][: x.ndim]),
        "closed over": lambda f: fshard.jit(lambda *_: gradient_of(f, grid)(params, data)),
    }
    for name, way in ways.items():
        assert error_of(way(RIGHT["seeded dropout"]), params, data) == "", name
        for wrong in ("other batches", "no psum", "g", "f", "dropout on the sum"):
            remedy, program = WRONG[wrong]
            assert remedy in error_of(way(program), params, data), (name, wrong)


@on(2)
def test_a_partial_result_must_be_completed_or_declared(mesh):
    grid, params, data = set_up(mesh)

    def loss(x, w):
        return mlp(SimpleNamespace(**w, tp=grid["tp"]), x).square().sum()

    def gradient(finish):
        by_input = fshard.grad(fshard.fsdp(loss, local="tp"))
        return fshard.jit(lambda x, w: finish(by_input(x, w), grid["tp"]))(data["x"], params)

    with refused("only this rank's part", "pmean if it is a gradient"):
        gradient(lambda x, _: x)
    w = fshard.gather(params)
    expected = torch.func.grad(lambda x: ((x @ w["up"].T).tanh() @ w["down"]).square().sum())
    close((gradient(pmean), pmean(gradient(varying), grid["tp"])), 2 * (expected(data["x"]),))


@on_both(2, long("2x2"))
def test_replicas_may_not_drift(mesh):
    w, x = (
        fshard.shard(torch.ones(2, 3), mesh, rule=lambda *_: {}),
        randn(3, seed=mesh.rank).float(),
    )

    def step(change):
        return fshard.jit(lambda w, x: fshard.from_local(w.local - change(x), w))(w, x)

    for remedy, change in [
        ('leaf "1" of the arguments differs', lambda x: x),
        ("generators differ", torch.randn_like),
        ("computes its own", lambda x: mesh.rank),
    ]:
        torch.manual_seed(mesh.rank)
        with refused(r"test_safe_axes.py:\d+: .* is replicated", remedy):
            step(change)
    close(step(lambda x: pmean(x, mesh)), 1 - pmean(x, mesh).expand(2, 3), 1e-6)
    close(step(lambda x: varying(x, mesh)).local, 1 - x.expand(2, 3), 1e-6)
    noisy = fshard.jit(lambda w: fshard.tree.map(lambda y: y + torch.randn_like(y), w))(w)
    close(pmax(noisy.local, mesh), noisy.local)
    apart = fshard.jit(lambda w, x: varying(fshard.from_local(w.local * x, w), mesh))(w, x)
    close(apart.local, x.expand(2, 3))

    def halved(leaves):
        halves = torch._foreach_div([y.local for y in leaves], 2)
        return list(map(fshard.from_local, halves, leaves))

    both = [fshard.shard(torch.ones(4), mesh), w]
    close(fshard.jit(halved)(both), [torch.ones(4) / 2, torch.ones(2, 3) / 2])


@on("threads 4")
def test_a_collective_over_another_mesh_of_the_same_ranks_counts(mesh):
    grid = fshard.make_mesh({"shard": 2, "replicate": 2}, device="cpu")
    w = fshard.shard(torch.ones(2), grid, rule=lambda *_: {})
    step = fshard.jit(lambda w, x: fshard.from_local(w.local * pmean(x, mesh), w))
    close(step(w, torch.tensor(float(mesh.rank))), torch.full((2,), 1.5))


@on_both(2, slow("2x2"))
def test_batches_that_part_later_are_refused_and_the_plan_still_serves(mesh):
    grid, params, data = set_up(mesh)
    step = fshard.jit(gradient_of(mlp, grid))
    expected = fshard.gather(step(params, data))
    is_odd_one = grid.rank == grid.size - 1
    for other in (data["own"], data["x"].roll(1, 0)):
        with refused('leaf "1.x" of the arguments differs'):
            step(params, data | {"x": other} if is_odd_one else data)
            for _ in range(0 if mesh.device.type == "cpu" else LAG):
                step(params, data)[0].item()
        close(step(params, data), expected)


def rounds(mesh, step, *args):
    before = connections(mesh).votes
    step(*args)
    return connections(mesh).votes - before


@on_both(2)
def test_a_mesh_of_one_axis_takes_no_more_rounds(mesh):
    grid, params, data = set_up(mesh)
    unchecked = fshard.jit(gradient_of(lambda c: mlp(c, varying(c.x, c.tp)), grid))
    checked = fshard.jit(gradient_of(RIGHT["seeded dropout"], grid))
    rounds(grid, unchecked, params, data)
    least = rounds(grid, unchecked, params, data)
    assert least == 2  # One before the plan, and one after.
    for call in range(2 * LAG):
        assert rounds(grid, checked, params, data | {"x": data["x"] + call}) == least
        psum(0, grid).item()

    adamw = fshard.optim.adamw(fshard.optim.warmup_cosine(0.1, 1, 5))
    weights = fshard.shard({"w": randn(4, 4, seed=0), "gain": randn(seed=1)}, mesh)

    @fshard.jit
    def train(weights, moments, x):
        grads = fshard.grad(fshard.fsdp(lambda w: (x @ w["w"] * w["gain"]).sum()))(weights)
        return adamw.step(weights, fshard.optim.clip_by_global_norm(grads, 1.0)[0], moments)

    train(weights, moments := adamw.init(weights), data["own"])
    for call in range(2 * LAG):
        assert rounds(mesh, train, weights, moments, data["own"] + call) == least


@on(slow("sim 2"), slow("sim 2x2"))
def test_a_steady_step_never_waits_for_the_device(mesh):
    grid, params, data = set_up(mesh)
    step = fshard.jit(gradient_of(RIGHT["seeded dropout"], grid))
    step(params, data)
    for call in range(3 * LAG):
        before = streams.syncs.total()
        step(params, data)
        assert streams.syncs.total() == before
        if call > LAG:
            torch.cuda.synchronize()  # The device catches up, and checksums arrive.


@on("threads 4", long("2x2"))
def test_a_rank_that_changes_its_plan_alone_is_noticed(mesh):
    grid, params, data = set_up(mesh)

    @fshard.jit
    def step(params, data, factor):
        return gradient_of(lambda c: mlp(c, c.x * factor), grid)(params, data)

    for factor in (1, 3, 1 + 2 * grid["shard"].rank, 1):
        step(params, data, factor)
    with refused("computes its own"):
        step(params, data, 3 if grid.rank == 1 else 1)
