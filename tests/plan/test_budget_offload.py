"""`Schedule(memory=..., host_memory=...)`: activations go to the host, and come back the same."""

import dataclasses
import json
import math
import pickle
import random
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fshard
from fshard.distributed.transport import activations, transfers
from fshard.plan.budget.footprint import footprint
from fshard.plan.ir.graph import FREE

from support import allocator
from support.budgets import chosen, least, within
from support.oracle import autograd, batches, close, counted, over, randn, refused
from support.pool import on, slow

WIDTH, ROWS = 16, 256
ONE_RUNG = fshard.Schedule(prefetch=2, keep_bytes=0, bucket_bytes=0)
"""It is planned ten times as fast."""
FIVE_RUNGS = fshard.Schedule(prefetch=2, bucket_bytes=0)
PLENTY = {"schedule": ONE_RUNG, "host_memory": math.inf}


def loss(weights, x):
    for w in weights:
        x = x + (x @ w).sin() * x.cos()
    return x.square().mean()


GRADIENT = fshard.value_and_grad(fshard.fsdp(loss))


def weights(depth=12):
    return [randn(WIDTH, WIDTH, seed=i) / 8 for i in range(depth)]


def inputs(mesh, rows=(ROWS, ROWS)):
    """Sharded weights, this rank's batch, and what plain PyTorch gives."""
    xs = [batches(mesh, count, WIDTH)[rank] for rank, count in enumerate(rows[: mesh.size])]
    return fshard.shard(weights(), mesh), xs[mesh.rank], autograd(over(loss, xs), weights())


def abstract(device="meta", depth=12, width=WIDTH, rows=ROWS, dtype=torch.float32):
    mesh = fshard.abstract_mesh({"shard": 2}, device=device)
    shapes = [torch.empty(width, width, dtype=dtype, device="meta") for _ in range(depth)]
    return fshard.shard(shapes, mesh), torch.empty(rows, width, dtype=dtype, device="meta")


def side_streams(device):
    return [transfers._side_stream(device, kind) for kind in ("store", "fetch")]


def pinned_slabs():
    """Records the size of each slab of pinned memory that is made."""
    sizes, real = [], torch.empty

    def empty(*args, **kwargs):
        x = real(*args, **kwargs)
        if kwargs.get("pin_memory") and x.dtype == torch.uint8:
            sizes.append(x.nbytes)
        return x

    return mock.patch.object(torch, "empty", empty), sizes


@pytest.mark.parametrize("tensors", [3, math.inf])
def test_each_budget_from_the_least_fits_and_keeps_to_both_limits(tensors):
    args = abstract(depth=8)
    host = PLENTY | {"host_memory": tensors * args[1].nbytes}
    low, without = least(GRADIENT, *args, **host), least(GRADIENT, *args, schedule=ONE_RUNG)
    assert low <= without - 2 * args[1].nbytes
    for budget in (low, low + 1000, (low + without) // 2):
        plan = within(GRADIENT, budget, **host).plan(*args)
        choice, ops = json.loads(plan.to_json())["budget"], plan._program.ops
        measured = footprint(plan._program.running(op for op in ops if op.target is not FREE))
        assert plan.peak_bytes <= measured.max() == choice["needs"] <= budget
        assert 0 < choice["host_bytes"] <= host["host_memory"]
    with refused(f"least that fits is memory={low} ", "offloads activations to"):
        within(GRADIENT, low - 1, **host).plan(*args)


def test_the_plan_says_what_was_offloaded():
    args = abstract(depth=6)
    plan = within(GRADIENT, 8 * args[1].nbytes, **PLENTY).plan(*args)
    assert re.search(r"\n  offloads \d+ \w+.* to [\d.]+ KiB of host memory\n", str(plan))
    offloads, reloads = (
        [copy for copy in plan.transfers if copy.kind == kind] for kind in ("offload", "reload")
    )
    counts = json.loads(plan.to_json())["budget"]["offloaded"]
    assert len(offloads) == len(reloads) == sum(counts.values()) > 0
    assert "test_budget_offload.py" in offloads[0].line and "reload" in plan.to_svg()
    assert str(pickle.loads(pickle.dumps(plan))) == str(plan)


def test_copies_replace_products_where_computation_hides_them():
    args = abstract(depth=8, width=8192, rows=16384, dtype=torch.bfloat16)
    budget = 5.6 * 2**30
    alone, helped = (
        chosen(within(GRADIENT, budget, ONE_RUNG, host), *args) for host in (None, math.inf)
    )
    assert alone["recomputed"]["mm"] and "mm" not in helped["recomputed"]
    assert helped["offloaded"] and helped["seconds"] < alone["seconds"]
    roomy = chosen(within(GRADIENT, math.inf, **PLENTY), *args)
    assert (roomy["offloaded"], roomy["host_bytes"]) == ({}, 0)


def test_a_cpu_mesh_offloads_nothing():
    args = abstract("cpu", depth=4)
    budget = least(GRADIENT, *args, **PLENTY)
    assert budget == least(GRADIENT, *args, schedule=ONE_RUNG)
    assert within(GRADIENT, budget, **PLENTY).plan(*args).transfers == ()


@pytest.mark.parametrize(("tensors", "schedule"), [slow(5, FIVE_RUNGS), (math.inf, ONE_RUNG)])
@on("sim 2")
def test_values_and_both_limits_hold_and_the_host_never_waits(mesh, tensors, schedule):
    from support.simulator import streams

    params, x, expected = inputs(mesh, (ROWS, ROWS - 40))
    host_memory = tensors * ROWS * WIDTH * 8
    options = {"schedule": schedule, "host_memory": host_memory}
    budget = fshard.pmax(least(GRADIENT, params, x, **options), mesh).item()
    step, (patch, slabs) = within(GRADIENT, budget, **options), pinned_slabs()
    with patch:
        close(step(params, x), expected)
        first_call = list(slabs)
        streams.syncs.clear()
        result, measured = allocator.peak(step, params, x)
    assert not streams.syncs and slabs == first_call
    assert 0 < sum(slabs) == chosen(step, params, x)["host_bytes"] <= host_memory
    assert measured <= budget
    close(result, expected)


@pytest.mark.parametrize("early", ["store", "fetch"])
@on("sim 1")
def test_the_simulator_would_see_a_missing_wait(mesh, early):
    from support.simulator import streams

    def copy_aside(device, kind, pairs, real=activations.copy_aside):
        work = real(device, kind, pairs)
        return work.ready([]) if kind == early else work

    params, x, _ = inputs(mesh)
    step = within(GRADIENT, 8 * x.nbytes, **PLENTY)
    try:
        with mock.patch.object(activations, "copy_aside", copy_aside):
            noticed = fshard.tree.norm(step(params, x)[1]).isnan()
    except RuntimeError as error:
        noticed = "RACE" in str(error)
    for stream in (streams.default, *side_streams(x.device)):
        stream.after.clear()
    assert noticed


LAYERS = {
    "transposed": lambda x, w: (w @ x.t().contiguous()).t().sin() + x,
    "split": lambda x, w: torch.cat([half.cos() for half in (x @ w).chunk(2, 1)], 1) * x,
    "sliced": lambda x, w: x + F.pad((x @ w)[1:, 2:].tanh(), (2, 0, 1, 0)),
    "in place": lambda x, w: (x @ w).relu_().add(x).mul_(0.5),
    "dropout": lambda x, w: x + F.dropout(x @ w, 0.3).sin(),
    "masked": lambda x, w: torch.where(x > 0, (x @ w).sin(), x),
    "complex": lambda x, w: (torch.complex(x, x @ w).conj() * torch.complex(x, x)).real.sin(),
    "channels last": lambda x, w: x + channels_last(x @ w).sin().flatten().view_as(x).cos(),
    "rows by data": lambda x, w: x * (x @ w)[x[:, 0] > -0.5].sin().cos().mean(),
}


def channels_last(x):
    return x.view(-1, 4, 2, 2).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
@on("sim 1")
def test_random_programs_give_the_same_bits(mesh, seed):
    layers = random.Random(seed).sample(list(LAYERS.values()), len(LAYERS))

    def composed(params, x):
        kept = x.t().contiguous().t().exp()  # It is returned long after it is made.
        for layer, w in zip(layers, params, strict=True):
            x = layer(x, w)
        return x.square().mean(), kept

    gradient = fshard.value_and_grad(fshard.fsdp(composed), has_aux=True)
    params, (x,) = fshard.shard(weights(len(layers)), mesh), batches(mesh, ROWS, WIDTH)
    results = []
    step = within(gradient, least(gradient, params, x, **PLENTY), **PLENTY)
    for f in (within(gradient, None), step):
        torch.manual_seed(seed)
        results.append(fshard.tree.map(torch.Tensor.cpu, fshard.gather(f(params, x))))
    close(*results, 0)
    assert step(params, x)[0][1].stride() == (1, ROWS)
    assert chosen(step, params, x)["offloaded"]["exp"]


@pytest.mark.slow
@on("sim 2")
def test_dynamic_sizes_share_one_pool_that_only_grows(mesh):
    budget = 10 * ROWS * WIDTH * 8
    schedule = dataclasses.replace(ONE_RUNG, memory=budget, host_memory=2 * budget)
    step, recordings = counted(GRADIENT, schedule=schedule, dynamic=lambda *_: [0])
    patch, slabs = pinned_slabs()
    for rows in ((200, 200), (20, 199), (ROWS, ROWS), (3, ROWS), (130, 7)):
        params, x, expected = inputs(mesh, rows)
        with patch:
            result, measured = allocator.peak(step, params, x)
        close(result, expected)
        assert measured <= budget
    assert len(recordings) == 2
    assert 0 < sum(slabs) == chosen(step, params, x)["host_bytes"] <= 2 * budget


@pytest.mark.slow
@on("sim 2")
def test_microbatches_offloaded_shards_remat_and_compile(mesh):
    params, x, expected = inputs(mesh, (2 * ROWS, 2 * ROWS))
    sharded = fshard.fsdp(loss)
    for f, given, options in (
        (fshard.accumulate(sharded, 2), params, {}),
        (fshard.value_and_grad(fshard.offload(sharded)), fshard.to_host(params), {}),
        (fshard.value_and_grad(fshard.fsdp(fshard.remat(loss))), params, {}),
        (GRADIENT, params, {"compile": True}),
    ):
        step = within(f, least(f, given, x, **PLENTY, **options) + x.nbytes, **PLENTY, **options)
        patch, slabs = pinned_slabs()
        with patch:
            close(step(given, x), expected)
        assert 0 < sum(slabs) == chosen(step, given, x)["host_bytes"]


@pytest.mark.slow
@on("sim 2")
def test_a_failure_leaves_nothing_in_flight_and_the_next_call_is_right(mesh):
    from support.simulator import streams

    def copy_aside(*args, real=activations.copy_aside):
        if len(works) == failing_at and mesh.rank == 1:
            raise MemoryError("no room")
        works.append(real(*args))
        return works[-1]

    params, x, expected = inputs(mesh)
    step, (patch, slabs) = within(GRADIENT, 9 * x.nbytes, **PLENTY), pinned_slabs()
    copies = len(step.plan(params, x).transfers)
    for failing_at in (1, copies // 2, copies - 1):  # noqa: B007
        works = []
        fails = pytest.raises((MemoryError, fshard.FshardError), match="no room")
        with patch, mock.patch.object(activations, "copy_aside", copy_aside), fails:
            step(params, x)
        in_flight = {copy for side in side_streams(x.device) for copy in side.after if copy.running}
        assert works and in_flight <= streams.default.after
        with patch:
            close(step(params, x), expected)
    assert sum(slabs) == chosen(step, params, x)["host_bytes"]


@on("sim 1")
def test_host_memory_that_cannot_be_pinned_is_named(mesh):
    def empty(*args, real=torch.empty, **kwargs):
        if kwargs.get("pin_memory"):
            raise RuntimeError("CUDA error: out of memory")
        return real(*args, **kwargs)

    params, x, expected = inputs(mesh)
    step = within(GRADIENT, 9 * x.nbytes, **PLENTY)
    with mock.patch.object(torch, "empty", empty), refused("Cannot pin", "Lower host_memory"):
        step(params, x)
    close(step(params, x), expected)
