import gc
import os
import resource
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

import fshard
from fshard import optim
from fshard.distributed import host_memory
from fshard.distributed.connections import connections
from fshard.distributed.transport import transfers

from support.oracle import MODES, autograd, batches, close, mlp, mlp_loss, over, refused
from support.pool import on, on_both, slow


def train(mesh, mode, place_params, place_moments):
    p, adamw = place_params(fshard.shard(mlp(), mesh)), optim.adamw(0.05)
    moments = place_moments(adamw.init(p))

    def step(p, moments, x):
        grads = fshard.grad(fshard.offload(fshard.fsdp(mlp_loss)))(p, x)
        return adamw.step(p, optim.clip_by_global_norm(grads, 0.1)[0], moments)

    step = mode(step, donate=(0, 1))
    for seed in range(3):
        p, moments = step(p, moments, batches(mesh, seed=seed)[mesh.rank])
    return p, moments


def places(tree):
    leaves = [tree["gain"], *(w for p in tree["layers"] for w in p.values())]
    return [(w.layout.offload, w.local.untyped_storage().filename is not None) for w in leaves]


@pytest.mark.slow
@on_both(1, 2, "2x2")
def test_each_leaf_and_its_moments_rest_where_they_were_put(mesh, tmp_path):
    def nowhere(tree):
        return tree

    def disk(tree):
        return fshard.to_disk(tree, tmp_path)

    def by_leaf(p):
        first, second, third = p["layers"]
        return p | {"layers": [disk(first), fshard.to_host(second), third]}

    expected = fshard.gather(train(mesh, MODES[0], nowhere, nowhere))
    start = fshard.shard(mlp(), mesh)
    for mode in MODES:
        for place, place_moments in [(disk, nowhere), (by_leaf, nowhere), (nowhere, disk)]:
            p, moments = train(mesh, mode, place, place_moments)
            close((p, moments), expected)
            assert places(p) == places(place(start))
            assert places(moments["exp_avg"]) == places(place_moments(place(start)))


@on_both(2)
def test_offload_composes_with_torch_func(mesh, tmp_path):
    params, direction, xs = mlp(), mlp(seed=5), batches(mesh)
    p, v = fshard.to_disk(fshard.shard((params, direction), mesh), tmp_path)
    gradient = torch.func.grad(lambda p: fshard.offload(fshard.fsdp(mlp_loss))(p, xs[mesh.rank]))
    expected = torch.func.jvp(torch.func.grad(over(mlp_loss, xs)), (params,), (direction,))
    for mode in MODES:
        close(mode(lambda p, v: torch.func.jvp(gradient, (p,), (v,)))(p, v), expected)


@on_both(1)
def test_files_have_no_names_and_last_as_long_as_their_shards(mesh, tmp_path):
    def mapped():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(str(tmp_path))

    (tmp_path / "fshard-of_a_run.shard").touch()
    for mode in MODES:
        state = train(mesh, mode, lambda p: fshard.to_disk(p, tmp_path), lambda m: m)
        assert mapped() == 3 * 7 and not os.listdir(tmp_path)
        del state
        assert mapped() == 0


@on("sim 2")
def test_pinned_blocks_are_used_again_and_keep_every_value(mesh):
    def steps(mode, place):
        return fshard.gather(train(mesh, mode, place, lambda m: m))

    expected = steps(MODES[0], lambda p: p)
    with mock.patch.object(host_memory, "SMALL", 1):
        for mode in MODES:
            close(steps(mode, fshard.to_host), expected)
            gc.collect()
            with mock.patch.object(host_memory, "_pin", side_effect=AssertionError):
                close(steps(mode, fshard.to_host), expected)


@on("sim 1")
def test_the_host_gets_no_pinned_block_that_a_copy_is_still_reading(mesh):
    like = torch.empty(host_memory.SMALL + 5)
    first = host_memory.empty(like, mesh.device, for_download=False).fill_(1)
    with mock.patch.object(torch.cuda.Event, "query", return_value=False):
        address = first.data_ptr()
        del first
        assert host_memory.empty(like, mesh.device, for_download=False).data_ptr() != address
    assert host_memory.empty(like, mesh.device, for_download=False).data_ptr() == address


@on_both(2)
def test_a_resting_shard_that_reaches_fsdp_is_named(mesh, tmp_path):
    p, x = fshard.shard(mlp(), mesh), batches(mesh)[0]
    for rest in (fshard.to_host, lambda w: fshard.to_disk(w, tmp_path)):
        for mode in MODES:
            with refused('"gain"', r"offload\(fshard.fsdp"):
                mode(fshard.fsdp(mlp_loss))(p | {"gain": rest(p["gain"])}, x)
    with refused("fshard.shard first"):
        fshard.to_host(mlp())


@on_both(2)
def test_a_directory_that_is_unusable_or_full_leaves_the_parameters_intact(mesh, tmp_path):
    params, xs, sgd = mlp(), batches(mesh), optim.sgd(1.0)
    p, blocked = fshard.shard(params, mesh), tmp_path / f"file{mesh.rank}"
    blocked.touch()
    with refused(blocked.name, "writable directory"):
        fshard.to_disk(p, blocked / "below")
    p = fshard.to_disk(p, tmp_path)
    moments = sgd.init(p)
    close(p, params, 0)  # This makes the group, through a file that must not meet the limit.

    def step(p, moments, x):
        return sgd.step(p, fshard.grad(fshard.offload(fshard.fsdp(mlp_loss)))(p, x), moments)

    # A limit on the size of files stands in for a full disk. It binds root too.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    for mode in MODES:
        run = mode(step, donate=(0, 1))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
        try:
            with refused(r'"layers.\d.w"', "free space"):
                run(p, moments, xs[mesh.rank])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        close(p, params, 0)
    grads = autograd(over(mlp_loss, xs), params)[1]
    close(run(p, moments, xs[mesh.rank])[0], fshard.tree.map(torch.sub, params, grads))


def blocks_in_a_step(mesh, depth, mode, place, microbatches):
    """How often the host waits for the simulated GPU."""
    from support.simulator import streams

    loss, adamw = fshard.offload(fshard.fsdp(mlp_loss)), optim.adamw(optim.warmup_cosine(1, 1, 9))
    optimizer = optim.loss_scaled(adamw, max_norm=1) if microbatches == 1 else adamw
    gradient = fshard.accumulate(loss, 2) if microbatches == 2 else fshard.value_and_grad(loss)

    def step(p, moments, x):
        return optimizer.step(p, optim.clip_by_global_norm(gradient(p, x)[1], 1)[0], moments)

    p, x = fshard.shard(mlp(depth), mesh), batches(mesh)[mesh.rank]
    run = mode(step, donate=(0, 1), schedule=fshard.Schedule(bucket_bytes=0))
    state = run(place[0](p), optimizer.init(place[1](p)), x)
    streams.syncs.clear()
    run(*state, x)
    return streams.syncs.total()


@pytest.mark.slow
@pytest.mark.parametrize(
    "where", ["host host", slow("disk disk"), slow("device host"), slow("host device")]
)
@on("sim 2")
def test_the_host_waits_for_the_gpu_a_few_times_however_many_leaves_there_are(
    mesh, where, tmp_path
):
    places = {"device": lambda t: t, "host": fshard.to_host}
    place = [places.get(name, lambda t: fshard.to_disk(t, tmp_path)) for name in where.split()]
    for mode in MODES:
        for microbatches in (1, 2):
            few, many = (blocks_in_a_step(mesh, n, mode, place, microbatches) for n in (1, 4))
            assert 0 < few == many <= 12, (mode, microbatches, few, many)


@on("sim 2")
def test_shards_on_disk_pass_through_a_bounded_amount_of_pinned_memory(mesh, tmp_path):
    def synchronize(meshes, real=transfers.synchronize):
        staged.append(connections(mesh).transfers.staged_bytes)
        real(meshes)

    params, xs, staged = mlp(12), batches(mesh), []
    p, loss = fshard.to_disk(fshard.shard(params, mesh), tmp_path), fshard.fsdp(mlp_loss)
    step = fshard.jit(fshard.grad(fshard.offload(loss)), schedule=fshard.Schedule(bucket_bytes=0))
    with mock.patch.multiple(transfers, STAGED_BYTES=500, synchronize=synchronize):
        grads = step(p, xs[mesh.rank])
    close(grads, autograd(over(mlp_loss, xs), params)[1])
    assert 500 < max(staged) <= 500 + 120 < sum(staged) / 4


def test_an_optimizer_of_offloaded_shards_can_be_planned_without_a_gpu():
    mesh = fshard.abstract_mesh({"shard": 4}, device="meta")
    p = fshard.to_host(fshard.shard(torch.empty(8, 2, device="meta"), mesh))
    adamw = optim.adamw()
    state = adamw.init(p)
    assert state["exp_avg"].layout == p.layout
    step = fshard.jit(lambda p, state: adamw.step(p, fshard.grad(loss)(p), state))
    loss = fshard.offload(fshard.fsdp(torch.sum))
    assert {move.kind for move in step.plan(p, state).transfers} == {"fetch", "store"}
