"""Five faults of hook-based FSDP that cannot happen here. See docs/pitfalls.md."""

import itertools
import math

import optree
import pytest
import torch

import fshard
from fshard import Schedule

from support.live import moves
from support.oracle import (
    MODES,
    autograd,
    batches,
    close,
    layer,
    mlp,
    mlp_loss,
    over,
    paths,
    planned,
    randn,
)
from support.pool import on_both, run, slow, slow_except


def with_frozen_trunk(params, x):
    first, trunk, more_trunk, last = params["layers"]
    x = layer(first, x)
    with torch.no_grad():
        features = layer(more_trunk, layer(trunk, x))
    return layer(last, x + features).square().mean() * params["gain"]


@pytest.mark.parametrize("prefetch", slow_except([0, 1, 2, math.inf], 1))
@on_both(2, quick=2)
def test_prefetching_across_no_grad_cuts_no_weight_off_from_its_gradient(mesh, prefetch):
    params, xs = mlp(4), batches(mesh)
    p, expected = fshard.shard(params, mesh), autograd(over(with_frozen_trunk, xs), params)
    assert all(expected[1]["layers"][i]["w"].any() for i in (0, 3))
    gradient = fshard.value_and_grad(fshard.fsdp(with_frozen_trunk))
    step = fshard.jit(gradient, schedule=Schedule(prefetch=prefetch, bucket_bytes=0))
    close([f(p, xs[mesh.rank]) for f in (gradient, step)], [expected] * 2)
    plan, trunk = step.plan(p, xs[mesh.rank]), ("layers.1", "layers.2")
    assert sorted(paths(plan, "reduce_scatter")) == [f"layers.{i}.{k}" for i in "03" for k in "bw"]
    assert sum(path.startswith(trunk) for path in paths(plan, "all_gather", backward=False)) == 4
    assert not any(path.startswith(trunk) for path in paths(plan, "all_gather", backward=True))


ORDER = (2, 0, 1, 0)


def with_a_block_called_twice(params, x):
    return mlp_loss(params | {"layers": [params["layers"][i] for i in ORDER]}, x)


def train_or_evaluate():
    def step(params, x, train):
        loss = fshard.fsdp(with_a_block_called_twice)
        return fshard.value_and_grad(loss)(params, x) if train else loss(params, x)

    return fshard.jit(step, schedule=Schedule(keep_bytes=math.inf, bucket_bytes=0))


def evaluate_first(mesh):
    params, xs, step = mlp(), batches(mesh), train_or_evaluate()
    p, x = fshard.shard(params, mesh), xs[mesh.rank]
    for train in (False, False, False, True, False, True):
        with torch.set_grad_enabled(train), moves() as seen:
            result = step(p, x, train)
        objective = over(with_a_block_called_twice, xs)
        close(
            result, autograd(objective, params) if train else with_a_block_called_twice(params, x)
        )
        gathered = [at.path for move, _ in seen if move.kind == "all_gather" for at in move.layouts]
        assert gathered == [f"layers.{i}.{k}" for i in ORDER[:3] for k in "wb"]
    return step.plan(p, x, True)


@pytest.mark.parametrize(("world", "device"), [(2, "cpu"), ("sim 2", "meta")])
def test_evaluating_first_leaves_the_order_of_prefetch_alone(world, device):
    fresh = train_or_evaluate().plan(planned(mlp(), 2, device), randn(4, 5, seed=0), True)
    plan = run(world, evaluate_first)[0]
    assert plan == fresh and str(plan) == str(fresh)


def in_remat_blocks(params, x, wrap=fshard.remat):
    for first, second in zip(params["layers"][::2], params["layers"][1::2], strict=True):
        x = wrap(lambda p, q, x: x + layer(q, layer(p, x)))(first, second, x)
    return (params["gain"] * x).square().mean()


@pytest.mark.parametrize("compile", [False, slow(True)])
@on_both(2)
def test_recomputed_blocks_compile_and_share_one_gather_with_their_backward(mesh, compile):
    params, xs = mlp(6), batches(mesh)
    p, schedule = fshard.shard(params, mesh), Schedule(bucket_bytes=480)
    step = fshard.jit(
        fshard.value_and_grad(fshard.fsdp(in_remat_blocks)), schedule=schedule, compile=compile
    )
    expected = autograd(over(lambda p, x: in_remat_blocks(p, x, lambda f: f), xs), params)
    close(step(p, xs[mesh.rank]), expected)
    again = paths(step.plan(p, xs[mesh.rank]), "all_gather", backward=True)
    assert sorted(again) == [f"layers.{i}.{k}" for i in range(6) for k in "bw"]
    with torch.profiler.profile() as profile:
        step(p, xs[mesh.rank])
    events = [event.name for event in profile.events()]
    assert any("Compiled" in name for name in events) == compile
    kernels = 2 if mesh.device.type == "cuda" else 1  # The simulator's calls the CPU's.
    assert compile or events.count("aten::tanh") == 12 * kernels


@on_both(2)
def test_casting_inputs_keeps_their_gradients(mesh):
    params, stem = mlp(dtype=torch.float32), randn(5, 5, seed=3, dtype=torch.float32)
    xs, ids = batches(mesh, dtype=torch.float32), torch.tensor([257, 258, 259, 256])

    def inner(params, batch):
        assert (batch["x"].dtype, batch["ids"].dtype) == (torch.bfloat16, torch.int64)
        return mlp_loss(params, batch["x"][batch["ids"] - 256]).float()

    def by_hand(stem, x):
        narrow = optree.tree_map(lambda w: w.bfloat16(), params)
        return inner(narrow, {"x": (x @ stem).bfloat16(), "ids": ids})

    expected = autograd(lambda both: by_hand(*both), (stem, xs[mesh.rank]))[1]
    assert all(g.any() and g.dtype == torch.float32 for g in expected)

    def narrow(f):
        return fshard.cast(f, torch.bfloat16, argnums=(0, 1))

    for mode, gradient in itertools.product(MODES, (torch.func.grad, fshard.grad)):
        for model in (fshard.fsdp(narrow(inner)), narrow(fshard.fsdp(inner))):

            def loss(p, stem, x, model=model):
                return model(p, {"x": x @ stem, "ids": ids})

            grads = mode(gradient(loss, argnums=(0, 1, 2)))(
                fshard.shard(params, mesh), stem, xs[mesh.rank]
            )
            close(grads[1:], expected, 0)


CASTS = {
    "none": fshard.fsdp,
    "inside": lambda f: fshard.fsdp(fshard.cast(f, torch.bfloat16)),
    "outside": lambda f: fshard.cast(fshard.fsdp(f), torch.bfloat16),
}


def rested(params, rest, folder):
    return {"none": lambda p: p, "host": fshard.to_host}.get(
        rest, lambda p: fshard.to_disk(p, folder)
    )(params)


def accumulating(cast, reduce):
    return fshard.accumulate(fshard.offload(CASTS[cast](mlp_loss)), 3, reduce=reduce)


@pytest.mark.parametrize("cast", [slow("none"), "inside", slow("outside")])
@pytest.mark.parametrize("reduce", ["each", "once"])
@pytest.mark.parametrize("rest", slow_except(["none", "host", "disk"], "disk"))
@on_both(2)
def test_accumulation_is_right_under_every_offload_cast_and_schedule(
    mesh, rest, reduce, cast, tmp_path
):
    params, xs = mlp(dtype=torch.float32), batches(mesh, 6, dtype=torch.float32)
    dtype = torch.float32 if cast == "none" else torch.bfloat16

    def by_hand(params, x):
        return mlp_loss(optree.tree_map(lambda w: w.to(dtype), params), x).float()

    # One backward for each microbatch, so that they round as ours do and are summed in float32.
    pieces = [autograd(lambda p, x=x: by_hand(p, x), params) for x in torch.cat(xs).chunk(6)]
    expected = optree.tree_map(lambda *terms: sum(terms) / 6, *pieces)
    reduces_narrow = (cast, reduce) == ("outside", "each")

    p, gradient = rested(fshard.shard(params, mesh), rest, tmp_path), accumulating(cast, reduce)
    jitted = [fshard.jit(gradient, schedule=Schedule(keep_bytes=keep)) for keep in (0, math.inf)]
    for f in (gradient, *jitted):
        with moves() as seen:
            value, grads = f(p, xs[mesh.rank])
        close((value, grads), expected, 1e-3 if reduces_narrow else 1e-6)
        for w, g in zip(p["layers"], grads["layers"], strict=True):
            assert (g["w"].layout, g["w"].dtype) == (w["w"].layout, torch.float32)
            assert (g["w"].local.untyped_storage().filename is not None) == (rest == "disk")
        reductions = [m for m, _ in seen if m.kind == "reduce_scatter"]
        assert sum(len(m.layouts) for m in reductions) == 6 * (3 if reduce == "each" else 1)
        assert {m.dtype for m in reductions} == {dtype if reduces_narrow else torch.float32}
        assert any(m.kind == "fetch" for m, _ in seen) == (rest != "none")
    kept, freed = (paths(f.plan(p, xs[0]), "all_gather", backward=True) for f in jitted[::-1])
    assert (kept, freed) == ([], ["layers.1.w"] * 3)


@pytest.mark.parametrize("cast", [slow("none"), slow("inside"), "outside"])
@pytest.mark.parametrize("reduce", ["each", "once"])
@pytest.mark.parametrize("rest", slow_except(["host", "disk"], "host"))
def test_offloaded_shards_cross_to_a_distinct_device_and_back(rest, reduce, cast, tmp_path):
    p = rested(planned(mlp(dtype=torch.float32), device="meta"), rest, tmp_path)
    for keep in (0, math.inf):
        schedule = Schedule(keep_bytes=keep, bucket_bytes=0)
        step = fshard.jit(accumulating(cast, reduce), schedule=schedule)
        plan = step.plan(p, torch.ones(6, 5))
        gathers = [c for c in plan.collectives if c.kind == "all_gather"]
        fetches = [t for t in plan.transfers if t.kind == "fetch" and t.paths != ("gain",)]
        assert [t.paths for t in fetches] == [c.paths for c in gathers] != []
        assert all(t.wait < c.start for t, c in zip(fetches, gathers, strict=True))
        assert fetches[2].start < gathers[1].wait
        for reduction in (c for c in plan.collectives if c.kind == "reduce_scatter"):
            stores = [t for t in plan.transfers if t.kind == "store" and t.paths == reduction.paths]
            assert any(t.start > reduction.wait for t in stores)
        offloaded = [
            v for v in plan._program.outputs if v.offload is not None or v.device.type == "cpu"
        ]
        assert len(offloaded) == 7 and {v.device.type for v in offloaded} == {"cpu"}
