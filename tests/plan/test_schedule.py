"""Where a plan puts its communication, and that it really shards."""

import itertools
import math

import pytest
import torch

import fshard
from fshard import Schedule

from support.live import Allocations
from support.oracle import (
    autograd,
    batches,
    close,
    layer,
    mlp,
    mlp_loss,
    over,
    paths,
    planned,
    refused,
)
from support.pool import WORLDS, long, on

GRADIENT = fshard.value_and_grad(fshard.fsdp(mlp_loss))
X = torch.ones(4, 5, dtype=torch.float64)


def plan_of(depth=4, f=GRADIENT, x=X, **schedule):
    return fshard.jit(f, schedule=Schedule(**schedule)).plan(planned(mlp(depth)), x)


def names(order, kinds="w"):
    return [f"layers.{i}.{kind}" for i in order for kind in kinds]


@on(*WORLDS)
def test_no_schedule_changes_a_result(mesh):
    params, xs = mlp(4), batches(mesh)
    p, expected = fshard.shard(params, mesh), autograd(over(mlp_loss, xs), params)
    options = list(itertools.product((0, 1, 2, math.inf), (0, 300, math.inf), (0, 250, math.inf)))
    for prefetch, bucket, keep in options[mesh.size + len(mesh.axes) - 2 :: 5]:
        schedule = Schedule(prefetch=prefetch, bucket_bytes=bucket, keep_bytes=keep)
        close(fshard.jit(GRADIENT, schedule=schedule)(p, xs[mesh.rank]), expected)


def test_weights_are_gathered_in_order_of_use_and_again_for_backward():
    plan = plan_of(bucket_bytes=0)
    assert paths(plan, "all_gather", backward=False) == names(range(4), "wb")
    # The last is still there, and the first has no input gradient to compute.
    assert paths(plan, "all_gather", backward=True) == names([2, 1])
    assert sorted(paths(plan, "reduce_scatter")) == names(range(4), "bw")


def test_keep_bytes_keeps_the_last_used_first():
    again = [
        paths(plan_of(6, bucket_bytes=0, keep_bytes=keep), "all_gather", backward=True)
        for keep in (199, 200, 450, math.inf)
    ]
    assert again == [names([4, 3, 2, 1]), names([3, 2, 1]), names([2, 1]), []]


def test_buckets_hold_up_to_their_limit():
    gathers = [c for c in plan_of(6, bucket_bytes=500).collectives if c.kind == "all_gather"]
    assert [c.nbytes for c in gathers] == [480, 480, 480, 400, 400]
    assert gathers[0].paths == tuple(names([0, 1], "wb"))


@pytest.mark.parametrize("prefetch", [0, 1, 2, 3])
def test_prefetch_is_how_many_gathers_are_in_flight(prefetch):
    plan = plan_of(6, bucket_bytes=0, prefetch=prefetch)
    gathers = [c for c in plan.collectives if c.kind == "all_gather"]
    for ahead, behind in zip(gathers[prefetch + 1 :], gathers, strict=False):
        assert behind.wait < ahead.start
    if prefetch:
        starts = [c.start for c in gathers[prefetch + 1 :]]
        assert starts == [c.wait + 1 for c in gathers[1 : len(starts) + 1]]
    else:
        assert all(c.wait == c.start + 1 for c in gathers)


def test_a_reduction_starts_before_backward_goes_on_and_overlaps_it():
    plan = plan_of(6, bucket_bytes=0, prefetch=0)
    backward = {(c.kind, c.paths[0]): c for c in plan.collectives if c.backward and c.paths}
    for i in range(2, 6):
        reduction = backward["reduce_scatter", f"layers.{i}.w"]
        assert reduction.start < backward["all_gather", f"layers.{i - 1}.w"].start
        assert reduction.wait > backward["all_gather", f"layers.{i - 1}.w"].wait


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("bucket_bytes", [0, 260, 500, 2**20])
def test_the_order_of_collectives_does_not_depend_on_activation_sizes(bucket_bytes, frozen):
    def loss(params, x):
        for p in params["layers"]:
            # Whether this is contiguous, and so which kernels torch picks, depends on the sizes.
            x = layer(p | {"w": p["w"].detach()} if frozen else p, x.transpose(0, 1)).contiguous()
        return x.sum()

    shapes = [(1, 1, 5), (1, 7, 5), (3, 4, 5), (512, 4096, 5)]
    xs = [torch.empty(shape, dtype=torch.float64, device="meta") for shape in shapes]
    plans = [plan_of(5, fshard.grad(fshard.fsdp(loss)), x, bucket_bytes=bucket_bytes) for x in xs]
    assert len({plan.collectives for plan in plans}) == 1
    assert plans[-1].peak_bytes > 1000 * plans[0].peak_bytes


def test_two_passes_over_the_model_do_not_hold_all_of_it():
    def twice(params, x):
        return mlp_loss(params, x) + mlp_loss(params, -x)

    plan = plan_of(8, fshard.fsdp(twice), bucket_bytes=0)
    assert paths(plan, "all_gather").count("layers.4.w") == 2
    plan = plan_of(8, fshard.fsdp(twice), bucket_bytes=0, keep_bytes=math.inf)
    assert paths(plan, "all_gather") == names(range(8), "wb")


@pytest.mark.parametrize("clip", [False, True])
def test_updates_follow_their_reductions_unless_they_need_the_norm(clip):
    adamw = fshard.optim.adamw(fshard.optim.warmup_cosine(0.1, 1, 2))

    def step(p, moments):
        grads = GRADIENT(p, X)[1]
        return adamw.step(
            p, fshard.optim.clip_by_global_norm(grads, 1)[0] if clip else grads, moments
        )

    p = planned(mlp(8))
    plan = fshard.jit(step, donate=(0, 1), schedule=Schedule(bucket_bytes=0)).plan(p, adamw.init(p))
    steps = [op for op in plan._program.ops if op.target != "free"]
    first_update = next(i for i, op in enumerate(steps) if len(op.writes) == 3)
    last_gather = max(c.start for c in plan.collectives if c.kind == "all_gather")
    assert (first_update < last_gather) != clip


def test_a_bad_schedule_is_refused():
    for options in ({"prefetch": -1}, {"prefetch": 0.5}, {"keep_bytes": "all"}):
        with refused(next(iter(options)), "math.inf"):
            Schedule(**options)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, long(torch.bfloat16)])
@on(2)
def test_live_whole_weights_and_gradients_do_not_grow_with_depth(mesh, dtype):
    def peak(depth, mode):
        p, x = fshard.shard(mlp(depth, width=32), mesh), batches(mesh, 2, width=32)[mesh.rank]
        gradient = mode(fshard.grad(fshard.fsdp(fshard.cast(mlp_loss, dtype))))
        gradient(p, x)
        with Allocations(lambda t: t.shape == (32, 32)) as whole:
            gradient(p, x)
        return whole.meter.peak / (32 * 32 * 8)

    def jit(f):
        return fshard.jit(f, schedule=Schedule(bucket_bytes=2 * 32 * 33 * 8))

    # Buckets of two matrices: one in use and one arriving, one filling and one being reduced.
    assert all(2 < peak(depth, jit) <= 4 * 2 + 1 for depth in (24, 72))
    assert peak(24, lambda f: f) >= 24
