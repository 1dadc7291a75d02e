"""A plan's bytes and FLOPs, against what really runs and against the textbook."""

import functools
import itertools
import json
import math
import os
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import fshard
from fshard.cli import llama
from fshard.distributed import transport
from fshard.distributed.transport import base, c10d, p2p, shared_memory
from fshard.plan.analysis import timeline
from fshard.sharding import pytree
from fshard.sharding.sharded import local_tensor as stored

from support.pool import on, slow

CONFIG = llama.Config(vocabulary=37, width=8, layers=1, heads=2)


def loss(params, tokens, config=CONFIG):
    return llama.loss(config, params, tokens, tokens)


def over_sockets():
    return mock.patch.object(shared_memory, "MOST_BYTES", -1)


@on("sockets 3", slow("2x2"))
def test_planned_bytes_are_those_handed_to_the_wire(mesh):
    def work(params, tokens):
        mixed = fshard.fsdp(fshard.cast(loss, torch.bfloat16))
        value, grads = fshard.accumulate(mixed, 2)(params, tokens)
        rows = fshard.all_to_all(value.expand(mesh.size, 3), mesh)
        return grads, fshard.ppermute(rows, mesh, [(0, 1), (2, 2)])

    step = fshard.jit(work, schedule=fshard.Schedule(bucket_bytes=1024))
    arguments = llama.init(CONFIG, mesh), torch.randint(37, (2, 5))
    plan, seen = step.plan(*arguments), []
    start, post, all_reduce = transport.start, p2p._post, dist.all_reduce

    def starting(move, xs):
        entry = {"kind": move.kind, "sent": 0, "whole": sum(x.nbytes for x in xs)}
        seen.append(entry)
        pending = start(move, xs)

        def finish():
            results = pending.wait()
            if move.kind == "all_gather":
                entry["whole"] = sum(x.nbytes for x in results)
            return results

        return base.Work(finish)

    def posting(mesh, incoming, outgoing):
        seen[-1]["sent"] += sum(x.nbytes for _, x in outgoing)
        return post(mesh, incoming, outgoing)

    def reducing(x, group, **options):
        if seen:  # Before the first move, ranks agree on the plan.
            seen[-1]["sent"] += 2 * (group.size() - 1) * x.nbytes // group.size()
        return all_reduce(x, group=group, **options)

    with (
        over_sockets(),
        mock.patch.object(transport, "start", starting),
        mock.patch.object(p2p, "_post", posting),
        mock.patch.dict(c10d._ALONE, all_reduce=reducing),
    ):
        step(*arguments)
    assert len({c.kind for c in plan.collectives}) == 5
    for planned, real in zip(plan.collectives, seen, strict=True):
        assert (planned.kind, planned.sent_bytes) == (real["kind"], real["sent"])
        if not (planned.kind == "all_reduce" and planned.paths):  # Replicas reduce only a part.
            assert planned.nbytes == real["whole"]


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts writes through /proc")
@on("sockets 2", slow("sockets 3"))
def test_an_all_reduce_writes_its_planned_bytes_to_the_sockets(mesh):
    """The test above sees what the backend is handed. This one has Linux count what it sends."""
    step, x = fshard.jit(lambda x: fshard.psum(x, mesh)), torch.ones(3 * 2**18)
    step(x)
    fshard.psum(1, mesh)
    before = psutil.Process().io_counters().write_chars
    step(x)
    fshard.psum(1, mesh)  # All have received, so this rank has sent.
    written = psutil.Process().io_counters().write_chars - before
    (planned,) = step.plan(x).collectives
    assert planned.sent_bytes <= written < 1.01 * planned.sent_bytes


@pytest.mark.parametrize("keep_bytes", [0, math.inf])
def test_full_sharding_sends_three_times_the_parameters_less_what_is_skipped(keep_bytes):
    config, ranks = (
        llama.Config(vocabulary=4096, width=1024, layers=2, heads=8, hidden=2048),
        1024,
    )
    shapes = llama.shapes(config)
    params = fshard.shard(shapes, fshard.abstract_mesh({"shard": ranks}))
    gradient = fshard.grad(fshard.fsdp(functools.partial(loss, config=config)))
    step = fshard.jit(gradient, schedule=fshard.Schedule(keep_bytes=keep_bytes))
    plan = step.plan(params, torch.empty(1, 8, dtype=torch.int64, device="meta"))
    total = sum(x.nbytes for x in pytree.leaves(shapes))
    # An embedding's backward does not read it. The head is still there when backward begins.
    skipped = total if keep_bytes else shapes["embed"].nbytes + shapes["head"].nbytes
    assert sum(c.nbytes for c in plan.collectives) == 3 * total - skipped
    assert json.loads(plan.to_json())["sent_bytes"] * ranks == (3 * total - skipped) * (ranks - 1)


@pytest.mark.parametrize("microbatches", [1, 2])
@on("sockets 3")
def test_peak_bytes_is_the_most_that_the_allocator_holds(mesh, microbatches):
    def chain(weights, x):
        return functools.reduce(lambda x, weight: torch.tanh(x @ weight), weights, x).sum()

    step = fshard.jit(fshard.accumulate(fshard.fsdp(chain), microbatches))
    weights = [torch.randn(516, 516) for _ in range(4)]
    arguments = fshard.shard(weights, mesh), torch.randn(256, 516)
    planned = step.plan(*arguments).peak_bytes
    planned -= sum(stored(x).nbytes for x in pytree.leaves(arguments))

    def allocated():
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            step(*arguments)
        events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
        return max(itertools.accumulate(changes))

    with over_sockets():
        assert abs(allocated() - planned) < 256  # A few scalars.
    assert allocated() < planned + 256


def test_memory_at_the_peak_is_told_by_kind():
    mesh = fshard.abstract_mesh({"shard": 2})
    weight, x = torch.empty(512, 512, device="meta"), torch.empty(3, 512, device="meta")

    def kinds(f):
        plan = fshard.jit(f).plan(fshard.shard(weight, mesh), x)
        return json.loads(plan.to_json())["peak_by_kind"]

    resident, product = weight.nbytes // 2 + x.nbytes, fshard.fsdp(lambda w, x: x @ w)
    forward = kinds(product)
    assert list(forward.values()) == [resident, x.nbytes, weight.nbytes, 0, 0]
    backward = kinds(fshard.grad(lambda w, x: product(w, x).sum()))
    assert (backward["weights"], backward["gradients"]) == (0, weight.nbytes * 3 // 2)


def test_flops_are_those_that_torch_counts():
    def network(weights, x):
        x = F.conv_transpose2d(F.conv2d(x, weights["in"], groups=2), weights["out"], stride=2)
        x = F.linear(x, weights["linear"], weights["bias"])
        return (x @ x.mT).sum()

    shapes = {"in": (4, 1, 3, 3), "out": (4, 3, 2, 2), "linear": (5, 8), "bias": (5,)}
    arguments = {name: torch.ones(shape) for name, shape in shapes.items()}, torch.ones(2, 2, 6, 6)
    with FlopCounterMode(display=False) as counter:
        network(*arguments)
    assert flops_of(network, *arguments) == counter.get_total_flops()
    # Backward does two more for each product, but the first layer's input needs no gradient.
    first = 2 * (2 * 4 * 4 * 4) * 9
    assert flops_of(fshard.grad(network), *arguments) == 3 * counter.get_total_flops() - first


def test_attention_counts_two_products_forward_and_five_backward():
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q).sum()

    q, product = torch.ones(2, 3, 16, 8), 2 * 2 * 3 * 16 * 16 * 8
    assert flops_of(attend, q) == 2 * product
    assert flops_of(fshard.grad(attend), q) == 7 * product


def flops_of(f, *arguments):
    return json.loads(fshard.jit(f).plan(*arguments).to_json())["flops"]


@pytest.mark.parametrize(
    ("prefetch", "wire_seconds", "expected"), [(0, 0.5, 4.5), (1, 0.5, 3.5), (1, 2, 7)]
)
def test_the_estimate_overlaps_only_what_is_prefetched(prefetch, wire_seconds, expected):
    """Three layers, each of one second."""
    mesh, weights = fshard.abstract_mesh({"shard": 2}), [torch.ones(4, 4) for _ in range(3)]
    chain = fshard.fsdp(lambda weights, x: functools.reduce(torch.mm, weights, x))
    step = fshard.jit(chain, schedule=fshard.Schedule(prefetch=prefetch, bucket_bytes=0))
    plan = step.plan(fshard.shard(weights, mesh), torch.ones(1, 4))
    line = timeline.estimate(plan, 32, 32 / (wire_seconds - 0.25), 0.25)
    assert line.times[-1] == pytest.approx(expected)
    assert sum(line.stalls.values()) == pytest.approx(expected - 3)
