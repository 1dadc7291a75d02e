"""What a plan carries from one microbatch to the next, and how often it records one."""

import collections
import dataclasses
import itertools
import json
import math
import pickle
import random
import types
from unittest import mock

import numpy as np
import pytest
import torch

import fshard
from fshard.plan.trace import subgraphs

from support import allocator
from support.budgets import chosen, least, within
from support.oracle import (
    autograd,
    batches,
    close,
    counted,
    dot,
    mlp,
    mlp_loss,
    over,
    paths,
    planned,
    randn,
)
from support.pool import long, on, on_both, slow

AMPLE = fshard.Schedule(memory=math.inf, prefetch=2)


def sent(plan):
    return sum(comm.sent_bytes for comm in plan.collectives if comm.paths)


def carried(plan, kind):
    found = json.loads(plan.to_json()).get("across_microbatches", [])
    return sorted(x["path"] for x in found if x["kind"] == kind)


def is_once(plan, *kinds):
    return all(set(collections.Counter(paths(plan, kind)).values()) == {1} for kind in kinds)


@pytest.mark.slow
@on(2, "sim 2", "sim 3", long("sockets 3"), long("2x2"), long("sim 2x2"))
def test_a_larger_budget_never_sends_more_and_is_never_passed(mesh):
    """The first rank's pieces are uneven, and it has less room than the others."""
    params = mlp(depth=3, width=64)
    xs = [randn(45 if r == 0 else 8, 64, seed=r) for r in range(mesh.size)]
    p, x, loss = fshard.shard(params, mesh), xs[mesh.rank], fshard.fsdp(mlp_loss)
    gradient, expected = fshard.accumulate(loss, 4), autograd(over(mlp_loss, xs), params)
    ends = [least(gradient, p, x), chosen(within(gradient, math.inf), p, x)["needs"]]
    counts = []
    for budget in np.linspace(*(fshard.pmax(n, mesh).item() for n in ends), 4):
        step = within(gradient, budget)
        result, measured = allocator.peak(step, p, x)
        close(result, expected)
        assert measured <= budget
        counts.append(sent(step.plan(p, x)))
    once = fshard.jit(fshard.grad(loss), schedule=fshard.Schedule(keep_bytes=math.inf))
    assert counts == sorted(counts, reverse=True) and len(set(counts)) > 2
    assert counts[-1] == sent(once.plan(p, x))


def test_keep_bytes_holds_across_microbatches_smallest_leaf_first():
    params = planned({"w": torch.ones(16, 16), "v": torch.ones(16, 8), "u": torch.ones(8, 4)})
    loss = fshard.fsdp(lambda p, frozen, x: (x @ frozen["w"] @ p["v"] @ frozen["u"]).sin().sum())
    gradient = fshard.accumulate(lambda p, x, frozen: loss(p, frozen, x), 5)
    args = {"v": params.pop("v")}, torch.ones(5, 16), params
    for keep, kept in ((0, ""), (639, "u"), (640, "uv"), (math.inf, "uvw")):
        plan = fshard.jit(gradient, schedule=fshard.Schedule(keep_bytes=keep)).plan(*args)
        counts = collections.Counter(paths(plan, "all_gather"))
        assert sorted(x for x in counts if counts[x] == 1) == carried(plan, "all_gather") == [*kept]
        assert paths(plan, "reduce_scatter") == ["v"] * 5
    plan = pickle.loads(pickle.dumps(fshard.jit(gradient, schedule=AMPLE).plan(*args)))
    assert "keeps weights across microbatches, in 1.6 KiB: u, v, w" in str(plan)
    assert "defers reductions to the last microbatch, in 512 B: v" in str(plan)


def test_the_last_microbatch_does_not_hold_the_shards_beside_the_sums():
    params = planned([torch.empty(256, 256, device="meta") for _ in range(16)], ranks=2)
    loss = fshard.fsdp(lambda p, x: torch.linalg.multi_dot([x, *p]).sum())
    schedule = dataclasses.replace(AMPLE, bucket_bytes=0)
    plan = fshard.jit(fshard.accumulate(loss, 3), schedule=schedule).plan(
        params, torch.ones(3, 256)
    )
    assert plan.peak_bytes < (8 + 16 + 16 + 4) * 256 * 256 * 4
    held = json.loads(plan.to_json())["peak_by_kind"]
    assert held["weights"] == 16 * 256 * 256 * 4


@on_both("2x2")
def test_replicas_are_reduced_once_a_step(mesh):
    params, xs = mlp(), batches(mesh)
    p, step = fshard.shard(params, mesh), fshard.jit(fshard.accumulate(fshard.fsdp(mlp_loss), 3))
    close(step(p, xs[mesh.rank]), autograd(over(mlp_loss, xs), params))
    plan = step.plan(p, xs[mesh.rank])
    assert is_once(plan, "all_reduce") and len(paths(plan, "all_reduce")) == 7
    assert paths(plan, "reduce_scatter").count("layers.0.w") == 3


@on_both(2, slow("2x2"))
def test_a_weightless_microbatch_stays_out_of_a_deferred_sum(mesh):
    def loss(p, batch):
        return mlp_loss(p, batch["x"]) * batch["n"].sum() / batch["n"].sum()

    params, xs = mlp(), batches(mesh, 3)
    counts = [[0, 1, 0] if r else [1, 0, 1] for r in range(mesh.size)]
    gradient = fshard.accumulate(fshard.fsdp(loss), 3, weight=lambda batch: batch["n"].sum())
    step, p = fshard.jit(gradient, schedule=AMPLE), fshard.shard(params, mesh)
    batch = {"x": xs[mesh.rank], "n": torch.tensor(counts[mesh.rank], device=mesh.device)}
    rows = [x[i] for x, ns in zip(xs, counts, strict=True) for i, n in enumerate(ns) if n]
    close(step(p, batch), autograd(over(mlp_loss, rows), params))
    assert is_once(step.plan(p, batch), "all_gather", "reduce_scatter")


@pytest.mark.parametrize(
    ("dtype", "terms"),
    [(torch.bfloat16, [512.0] + [1.0] * 16), slow(torch.float16, [60000.0] * 2 + [1.0] * 15)],
)
@on_both(2, slow("2x2"))
def test_a_deferred_sum_of_narrow_gradients_is_kept_in_float32(mesh, dtype, terms):
    def loss(w, x):
        return (w * x).float().sum()

    p, x = fshard.shard(torch.ones(2), mesh), torch.tensor(terms, device=mesh.device).to(dtype)
    for f in (fshard.fsdp(fshard.cast(loss, dtype)), fshard.cast(fshard.fsdp(loss), dtype)):
        step = fshard.jit(fshard.accumulate(f, 17), schedule=AMPLE)
        close(step(p, x)[1], torch.full((2,), sum(terms) / 17), 1e-7)
        assert is_once(step.plan(p, x), "all_gather", "reduce_scatter")


def twice(loss, p, x):
    return fshard.remat(loss)(p, x) + loss(p, x.cos())


def twice_and_halved(loss, p, x):
    return twice(loss, p, x) * halved(loss, p, x)


def halved(loss, p, x):
    return loss(fshard.tree.map(lambda w: w / 2, p), x)


def scaled_by_the_batch(loss, p, x):
    return loss(fshard.tree.map(lambda w: w * x.new_tensor(len(x)), p), x)


def scaled_by_a_number(loss, p, x):
    return loss(fshard.tree.map(lambda w: w * len(x), p), x)


def squared(loss, p, x):
    return loss(fshard.tree.map(torch.square, p), x)


def decayed(loss, p, x):
    sharded = isinstance(p["gain"], fshard.Sharded)
    return loss(p, x) + (fshard.tree.vdot if sharded else dot)(p, p)


def fewer_layers_for_fewer_rows(loss, p, x):
    return loss(p | {"layers": p["layers"][: len(x)]}, x)


@pytest.mark.parametrize(
    "around",
    [
        scaled_by_a_number,
        twice,
        *map(slow, (twice_and_halved, halved, scaled_by_the_batch, squared, decayed)),
        slow(fewer_layers_for_fewer_rows),
    ],
)
@on(2, long("2x2"))
def test_only_what_all_microbatches_share_is_carried(mesh, around):
    params, xs = mlp(depth=2), batches(mesh, 4)

    def objective(p, x):
        return sum(around(mlp_loss, p, piece) * len(piece) for piece in x.tensor_split(3)) / 4

    gradient = fshard.accumulate(lambda p, x: around(fshard.fsdp(mlp_loss), p, x), 3)
    step, p = fshard.jit(gradient, schedule=AMPLE), fshard.shard(params, mesh)
    close(step(p, xs[mesh.rank]), autograd(over(objective, xs), params))
    plan = step.plan(p, xs[mesh.rank])
    shared = {twice: 4, halved: 4, decayed: 4, squared: 4, fewer_layers_for_fewer_rows: 2}
    shared[twice_and_halved] = 8
    assert len(carried(plan, "all_gather")) == shared.get(around, 0)
    assert len(carried(plan, "reduce_scatter")) == (shared | {squared: 0}).get(around, 0)
    assert around is not twice or is_once(plan, "all_gather", "reduce_scatter", "all_reduce")


@pytest.mark.slow
@on_both(2, "2x2")
def test_stacked_and_offloaded_weights_are_carried(mesh):
    def loss(stack, x):
        for w in stack:
            x = (x @ w).tanh()
        return x.sum()

    stack, xs = randn(3, 5, 5, seed=0), batches(mesh)
    p, expected = (
        fshard.shard(stack, mesh, rule=lambda *_: {"shard": 1}),
        autograd(over(loss, xs), stack),
    )
    mean = fshard.fsdp(lambda stack, x: 4 * loss(stack, x) / len(x))
    for f, given in ((mean, p), (fshard.offload(mean), fshard.to_host(p))):
        step = fshard.jit(fshard.accumulate(f, 3), schedule=AMPLE)
        close(step(given, xs[mesh.rank]), expected)
        assert is_once(step.plan(given, xs[mesh.rank]), "all_gather", "reduce_scatter")


@on(2)
def test_a_tensor_of_the_steps_own_may_be_added_to_in_the_last_microbatch(mesh):
    def step(p, x):
        seen, calls = torch.zeros_like(x[:1]), itertools.count(1)
        seen += 1

        def loss(p, x):
            if next(calls) == 4:
                seen.add_(x.sin())
            return mlp_loss(p, x)

        return fshard.accumulate(fshard.fsdp(loss), 4)(p, x), seen

    args = fshard.shard(mlp(depth=1), mesh), batches(mesh)[mesh.rank]
    close(fshard.jit(step, schedule=AMPLE)(*args), fshard.gather(step(*args)))


def test_a_kept_weight_is_decoded_at_each_use():
    def loss(w, x, frozen):
        x = x * w
        for codes, scales in frozen:
            x = (x @ (codes * scales)).sin()
        return x.sum()

    frozen = [(torch.ones(256, 256, dtype=torch.int8), torch.ones(256, 1)) for _ in range(16)]
    w, frozen = planned((torch.ones(256), frozen), ranks=8)
    schedule = dataclasses.replace(AMPLE, bucket_bytes=0)
    step = fshard.jit(fshard.accumulate(fshard.fsdp(loss), 3), schedule=schedule)
    plan = step.plan(w, torch.ones(3, 256), frozen)
    assert is_once(plan, "all_gather") and len(carried(plan, "all_gather")) == 33
    assert plan.peak_bytes < (16 + 2 + 3 * 4) * 256 * 256, "all codes, and a few decoded weights"


# Recording


def recordings(step, *args):
    """The step's result, and how often it recorded a microbatch."""
    with mock.patch.object(subgraphs, "_record", wraps=subgraphs._record) as record:
        return step(*args), record.call_count


@pytest.mark.parametrize(("rows", "expected"), [(32, 1), (40, 2)])
def test_a_microbatch_is_recorded_once_for_each_shape(rows, expected):
    def loss(w, batch):
        notes, x = {"calls": 0}, batch.pop("x")
        notes["calls"] += 1
        y = torch.dropout(x, 0.5, True) * torch.tensor([1.0, 2.0])
        return (w * y).sum(), {"y": y, "rows": len(x)}

    gradient, args = fshard.accumulate(loss, 32, has_aux=True), (torch.ones(2), torch.ones(rows, 2))
    step, steps = counted(lambda w, x: gradient(w, {"x": x}))
    for count in (expected, 0):
        torch.manual_seed(count)
        eager = gradient(args[0], {"x": args[1]})
        torch.manual_seed(count)
        close(recordings(step, *args), (eager, count), 0)
    assert len(steps) == 1


@dataclasses.dataclass
class Tally:
    count: int = 0

    def next(self):
        self.count += 1
        return self.count


def in_a_cell():
    count = 0

    def following():
        nonlocal count
        count += 1
        return count

    return following


def in_a_dict():
    state = {"count": 0}
    return lambda: state.update(count=state["count"] + 1) or state["count"]


def in_a_list():
    seen = []
    return lambda: seen.append(None) or len(seen)


def in_an_array():
    counts = np.zeros(1)
    return lambda: float(np.add(counts, 1, out=counts)[0])


def in_a_constant():
    count = torch.tensor(0)
    return lambda: int(count.add_(1))


def in_a_tensor():
    count = torch.zeros(3)
    return lambda: count.add_(1).sum()


def behind_a_builtin():
    holders = [types.SimpleNamespace(count=0)]

    def following():
        max(holders, key=id).count += 1
        return max(holders, key=id).count

    return following


def switched_once():
    state = types.SimpleNamespace(scale=1)

    def following():
        scale, state.scale = state.scale, 2
        return scale

    return following


def from_a_generator():
    numbers = (n for n in range(1, 99))
    return lambda: next(numbers)


COUNTERS = {
    f.__name__: f
    for f in (
        *(in_a_cell, in_a_dict, in_a_list, in_an_array, in_a_constant, in_a_tensor),
        *(behind_a_builtin, switched_once, from_a_generator),
    )
} | {
    "attribute": lambda: Tally().next,
    "iterator": lambda: itertools.count(1).__next__,
    "deque": lambda: collections.deque(range(1, 99)).popleft,
    "random": lambda: random.Random(0).random,
    "numpy": lambda: np.random.default_rng(0).random,
}


@pytest.mark.parametrize("name", COUNTERS)
def test_state_that_the_step_makes_may_change_between_microbatches(name):
    def step(w, x):
        following = COUNTERS[name]()
        return fshard.accumulate(lambda w, x: (w * x).sum() * following(), 4)(w, x)

    args = torch.ones(2), torch.arange(8.0).view(4, 2)
    jitted, steps = counted(step)
    for _ in range(2):
        close(jitted(*args), step(*args), 1e-6)
    assert len(steps) == 1 or name == "from_a_generator", "which the guards cannot follow"


def test_older_state_is_changed_by_every_microbatch():
    tally, log = Tally(), []

    def counting(w, x):
        return (w * x).sum() * tally.next()

    def logging(w, x):
        log.append(len(x))
        return (w * x).sum()

    w, x = torch.ones(()), torch.ones(4)
    counter, logger = (fshard.jit(fshard.accumulate(f, 4)) for f in (counting, logging))
    assert [counter(w, x)[0].item() for _ in range(2)] == [2.5, 6.5]
    logger(w, x), logger(w, x)
    assert log == [1] * 8


def test_a_cache_that_the_first_microbatch_fills_costs_one_more_recording():
    cache = {}
    gradient = fshard.accumulate(lambda w, x: (w * x).sum() * cache.setdefault("scale", 3), 8)
    close(recordings(fshard.jit(gradient), torch.ones(()), torch.ones(8))[1], 2)


@on(2)
def test_ranks_that_record_more_or_less_often_name_their_collectives_alike(mesh):
    w, x = fshard.shard(randn(5, seed=0), mesh), randn(4 + mesh.rank, 5, seed=mesh.rank)
    gradient = fshard.accumulate(fshard.fsdp(lambda w, x: fshard.psum((w * x).sum(), mesh)), 4)
    step, steps = counted(gradient)
    close(step(w, x), fshard.gather(gradient(w, x)))
    assert len(steps) == 1
