"""`reproducible`: right against plain PyTorch, and the same bits at any number of ranks."""

import hashlib
import math
import weakref

import optree
import pytest
import torch
import torch.nn.functional as F

import fshard
from fshard import optim
from fshard.utils.tensors import raw

from support import pool
from support.oracle import MODES, autograd, close, eager, layer, lazy, mlp, mlp_loss, randn, refused
from support.pool import long, on, on_both, slow
from support.samples import noisy_block, random_rule, stacked

F32, BF16 = torch.float32, torch.bfloat16


def in_order(loss, params, pieces):
    """Plain PyTorch: each piece's gradient, added one after another."""
    values, grads = zip(*(autograd(lambda p, x=x: loss(p, x), params) for x in pieces), strict=True)
    return torch.stack(values).mean(), optree.tree_map(lambda *gs: sum(gs) / len(gs), *grads)


@on("threads 3", slow(2), long("sockets 3"), slow("sim 3"), slow("threads 2x2"), long("sim 2x2"))
def test_it_has_the_bits_of_a_loop_in_plain_pytorch(mesh):
    full = mlp(dtype=F32)
    for count, mode in [(1, eager), (2, fshard.jit), (5, fshard.jit), (6, eager)]:
        x, rule = randn(2 * count, 5, seed=count, dtype=F32), random_rule(count, mesh)
        f = mode(fshard.reproducible(fshard.fsdp(mlp_loss), count))
        close(
            f(fshard.shard(full, mesh, rule=rule), x), in_order(mlp_loss, full, x.chunk(count)), 0
        )


def test_plain_parameters_need_no_mesh():
    full, x = mlp(), randn(6, 5, seed=0)
    for mode in MODES:
        close(
            mode(fshard.reproducible(mlp_loss, 3))(full, x), in_order(mlp_loss, full, x.chunk(3)), 0
        )


def masked_loss(params, batch):
    errors = layer(params["layers"][0], batch["x"]).square().sum(1)
    return (errors * batch["mask"]).sum() / batch["mask"].sum(), {"errors": errors, "none": None}


@on("threads 3", long("threads 7"), long("sim 3"))
def test_weights_uneven_rows_and_aux_are_those_of_the_whole_batch(mesh):
    mask = torch.tensor([1, 0, 1, 0, 0, 0, 1, 1, 1, 0, 1.0], device=mesh.device)
    full, batch = mlp(), {"x": randn(11, 5, seed=0), "mask": mask}
    expected = autograd(lambda p: masked_loss(p, batch)[0], full)
    errors = masked_loss(full, batch)[1]["errors"].tensor_split(4)
    f = fshard.reproducible(
        fshard.fsdp(masked_loss), 4, weight=lambda piece: piece["mask"].sum(), has_aux=True
    )
    for mode in MODES:
        (value, aux), grads = mode(f)(fshard.shard(full, mesh), batch)
        close((value, grads), expected)
        close([x["errors"] for x in aux], list(errors))


def digest(tree):
    leaves = optree.tree_leaves(fshard.gather(tree))
    return hashlib.sha256(b"".join(map(raw, leaves))).hexdigest()


def tied(params, x):
    """Its first weight is used twice, and its second only for some microbatches."""
    first, second, _ = params["layers"]
    x = noisy_block(first, x)
    return noisy_block(first, layer(second, x) if x[0, 0] > 0 else x).square().mean()


def by_layer(stack, x):
    return stacked(noisy_block)({"layers": [{"w": w, "b": w[0]} for w in stack]}, x)


NOISY = stacked(noisy_block)
LOSSES = {
    "dropout": (fshard.jit, fshard.fsdp(NOISY)),
    "eager": (eager, fshard.fsdp(NOISY)),
    "branches": (eager, fshard.fsdp(tied)),
    "lazy": (eager, lazy(tied)),
    "bf16": (fshard.jit, fshard.fsdp(fshard.cast(NOISY, BF16, argnums=(0, 1)))),
    "sent in bf16": (fshard.jit, fshard.cast(fshard.fsdp(NOISY), BF16, argnums=(0, 1))),
    "sent eagerly in bf16": (eager, fshard.cast(fshard.fsdp(tied), BF16, argnums=(0, 1))),
    "remat": (fshard.jit, fshard.fsdp(stacked(fshard.remat(noisy_block)))),
    "remat around fsdp": (eager, fshard.remat(fshard.fsdp(NOISY))),
    "two gathers": (fshard.jit, lambda p, x: sum(fshard.fsdp(NOISY)(p, y) for y in (x, -x))),
    "offload": (fshard.jit, fshard.offload(fshard.fsdp(NOISY))),
    "eager offload": (eager, fshard.offload(fshard.fsdp(NOISY))),
    "stack": (fshard.jit, fshard.fsdp(by_layer)),
}


def trained(mesh, names):
    found = {}
    for name in names:
        mode, loss = LOSSES[name]
        if name == "stack":
            stack = randn(3, 5, 5, seed=0, dtype=F32)
            params = fshard.shard(stack, mesh, rule=lambda *_: {"shard": 1})
        else:
            params = fshard.shard(mlp(dtype=F32), mesh)
        params, adamw = fshard.to_host(params) if "offload" in name else params, optim.adamw(0.1)

        def step(params, moments, x, loss=loss, adamw=adamw):
            value, grads = fshard.reproducible(loss, 5)(params, x)
            return *adamw.step(params, optim.clip_by_global_norm(grads, 0.1)[0], moments), value

        moments, step = adamw.init(params), mode(step, donate=(0, 1))
        torch.manual_seed(mesh.rank)  # Only rank 0's counts.
        for seed in range(3):
            params, moments, value = step(params, moments, randn(12, 5, seed=seed, dtype=F32))
        found[name] = digest([params, moments, value])
    return found


@pytest.mark.parametrize(
    ("worlds", "names"),
    [
        (["threads 1", "threads 3"], ["dropout"]),
        slow(["threads 1", "threads 2"], ["remat", "two gathers", "stack", "eager offload"]),
        slow(["threads 1", "threads 7", "threads 2x2"], ["sent eagerly in bf16"]),
        slow(["sim 2", "sim 3"], ["lazy", "offload"]),
        long([1, "sockets 3", "2x2"], list(LOSSES)),
        long(["sim 1", "sim 3", "sim 2x2"], list(LOSSES)),
    ],
    ids=str,
)
def test_training_has_the_same_bits_in_every_world(worlds, names):
    first, *others = (x for world in worlds for x in pool.run(world, trained, names))
    assert others == [first] * len(others)


@on("threads 2")
def test_draws_differ_between_microbatches_and_steps_and_follow_the_seed(mesh):
    params, x = fshard.shard(torch.ones(2), mesh), torch.ones(4)
    loss = fshard.fsdp(lambda w, x: (w.sum(), torch.rand(())))
    draws = []
    for mode in MODES:
        f = mode(fshard.reproducible(loss, 4, has_aux=True))
        torch.manual_seed(5)
        draws.append([draw.item() for _ in range(2) for draw in f(params, x)[0][1]])
    assert draws[0] == draws[1] and len(set(draws[0])) == 8


def split_layer(params, x, axis):
    hidden = torch.dropout(x * params["gain"], 0.3, True) @ params["up"].T
    return fshard.psum(hidden.tanh() @ params["down"].T, axis).square().mean()


def tensor_parallel(mesh):
    mesh = fshard.make_mesh({"tensor": 2, "shard": mesh.size // 2}, device=mesh.device)
    full = {"gain": randn(5, seed=0), "up": randn(6, 5, seed=1), "down": randn(5, 6, seed=2)}
    dims = {"gain": {}, "up": {"tensor": 0, "shard": 0}, "down": {"tensor": 1, "shard": 0}}
    params, x = fshard.shard(full, mesh, rule=lambda path, _: dims[path]), randn(8, 5, seed=3)
    found = []
    for mode, is_lazy in [(eager, False), (eager, True), (fshard.jit, False)]:
        split = fshard.fsdp(split_layer, local="tensor", lazy=is_lazy)

        def loss(params, x):  # What comes before fsdp runs again, and must draw the same.
            return split(params, x + torch.rand(()), mesh["tensor"])

        def whole(params, x):
            return fshard.fsdp(split_layer)(params, x + torch.rand(()), mesh[()])

        torch.manual_seed(0)
        found.append(mode(fshard.reproducible(loss, 4))(params, x))
        torch.manual_seed(0)
        close(found[-1], fshard.gather(fshard.reproducible(whole, 4)(params, x)))
    with refused("collective over", "local="):
        fshard.reproducible(fshard.fsdp(split_layer), 4)(params, x, mesh["tensor"])
    return digest(found)


@pytest.mark.slow
@pytest.mark.parametrize("worlds", [(2, "threads 6"), ("sim 2", "sim 2x2")], ids=str)
def test_tensor_parallel_ranks_share_a_microbatch(worlds):
    assert len({x for world in worlds for x in pool.run(world, tensor_parallel)}) == 1


@on("threads 2x2", slow("2x2"), slow("sim 2x2"))
def test_ranks_share_a_microbatch_along_a_local_axis_that_splits_no_weight(mesh):
    full, x, line = mlp(), randn(8, 5, seed=0), mesh["replicate"]

    def by_rows(params, x):
        return fshard.pmean(mlp_loss(params, x.chunk(line.size)[line.rank]), line)

    f = fshard.reproducible(fshard.fsdp(by_rows, local="replicate"), 4)
    for mode in MODES:
        close(mode(f)(fshard.shard(full, mesh), x), in_order(mlp_loss, full, x.chunk(4)))


def language_model(params, tokens):
    x = params["embed"][tokens]
    for up, down in params["blocks"]:
        x = x + torch.dropout(F.silu(x @ up.T) @ down.T, 0.1, True)
    return F.cross_entropy((x @ params["embed"].T).flatten(0, 1), tokens.roll(1, 1).flatten())


def under_budgets(mesh):
    """Tiles, which change rounding, would save much here."""
    blocks = [[randn(*s, seed=i, dtype=F32) / 9 for s in ((4099, 8), (8, 4099))] for i in range(2)]
    params = fshard.shard({"embed": randn(4101, 8, seed=9, dtype=F32), "blocks": blocks}, mesh)
    f, tokens = fshard.reproducible(fshard.fsdp(language_model), 2), torch.arange(1200).view(2, -1)
    with pytest.raises(fshard.FshardError) as error:
        fshard.jit(f, schedule=fshard.Schedule(memory=0)).plan(params, tokens)
    least, found = fshard.pmax(error.value.least, mesh).item(), []
    schedules = [{}, {"memory": least}, {"memory": 2**40}, {"prefetch": 0, "bucket_bytes": 0}]
    steps = [fshard.jit(f, schedule=fshard.Schedule(**options)) for options in schedules]
    assert steps[1].plan(params, tokens).peak_bytes < 0.9 * steps[0].plan(params, tokens).peak_bytes
    for step in steps:
        torch.manual_seed(0)
        found.append(digest(step(params, tokens)))
    return found


@pytest.mark.slow
def test_no_budget_or_schedule_changes_a_bit():
    assert len({x for n in (1, 2) for x in pool.run(f"threads {n}", under_budgets)[0]}) == 1


@on("threads 1")
def test_the_number_of_threads_changes_no_bit(mesh):
    params, x = fshard.shard(randn(3, seed=0, dtype=F32), mesh), randn(10**5, 3, seed=1, dtype=F32)
    loss, found = fshard.fsdp(lambda w, x: (x * w).sin().sum()), []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        found.append([mode(fshard.reproducible(loss, 1))(params, x)[0] for mode in MODES])
        assert torch.get_num_threads() == threads
    close(*found, 0)


@pytest.mark.parametrize("name", ["dropout", slow("sent in bf16"), slow("stack"), slow("hybrid")])
def test_a_plan_sends_and_holds_what_that_of_accumulate_does(name):
    axes = {"replicate": 2, "shard": 2} if name == "hybrid" else {"shard": 4}
    mesh, loss = fshard.abstract_mesh(axes), LOSSES.get(name, LOSSES["dropout"])[1]
    layers = [{"w": torch.empty(1024, 1024), "b": torch.empty(1024)} for _ in range(12)]
    full = torch.empty(12, 1024, 1024) if name == "stack" else {"layers": layers}
    params = fshard.shard(full, mesh, rule=(lambda *_: {"shard": 1}) if name == "stack" else None)
    x = torch.ones(8, 1024)
    ours = fshard.jit(fshard.reproducible(loss, 8)).plan(params, x)
    theirs = fshard.jit(fshard.accumulate(loss, 2)).plan(params, x[:2])
    sent = [sum(x.sent_bytes for x in plan.collectives) for plan in (ours, theirs)]
    # It sends a key and a checksum too. And accumulate's replicas add up before they communicate.
    assert sent[0] <= sent[1] * (1.1 if name == "hybrid" else 1) + 100
    # It holds a few layers' terms more, and far from all twelve.
    assert ours.peak_bytes <= theirs.peak_bytes + 2 * 4 * 1024**2


@on("threads 2")
def test_sparse_unused_and_frozen_weights_and_no_tensor_outlives_a_call(mesh):
    full, rows = {"table": randn(7, 3, seed=0), "unused": randn(2, seed=1)}, torch.arange(6) % 4
    frozen = randn(3, seed=2)

    def loss(params, rows, frozen):
        return (F.embedding(rows, params["table"], sparse=True) @ frozen).sin().mean()

    params, f = fshard.shard(full, mesh), fshard.reproducible(fshard.fsdp(loss), 3)
    value, grads = f(params, rows, fshard.shard(frozen, mesh))
    close((value, grads), autograd(lambda p: (p["table"][rows] @ frozen).sin().mean(), full))
    gone = [weakref.ref(tree["table"].local_tensor) for tree in (params, grads)]
    del params, grads
    assert [x() for x in gone] == [None, None]


@on_both("threads 2")
def test_batches_that_differ_between_ranks_are_refused(mesh):
    params, x = fshard.shard(mlp(), mesh), randn(4, 5, seed=0)
    other = x.clone()
    other[3, 4] += 1e-9 * (mesh.rank == 1)
    for mode in MODES:
        f = mode(fshard.reproducible(fshard.fsdp(lambda p, batch: mlp_loss(p, batch["x"])), 2))
        with refused("batch differs between rank 0 and rank 1", '"x"', "the whole batch"):
            f(params, {"a": x, "x": other})
        close(f(params, {"a": x, "x": x}), autograd(lambda p: mlp_loss(p, x), mlp()))


@on("threads 2")
def test_what_would_depend_on_the_ranks_is_refused(mesh):
    params, x, loss = fshard.shard(mlp(), mesh), randn(4, 5, seed=0), fshard.fsdp(mlp_loss)

    def call(f, count=2, **options):
        return fshard.reproducible(f, count, **options)(params, x)

    with refused("4 rows", "too few for 5 microbatches"):
        call(loss, 5)
    with refused("microbatches is 0"):
        call(loss, 0)
    with refused("other than through a gather", "inside it"):
        call(lambda p, x: loss(fshard.tree.map(torch.tanh, p), x))
    with refused("collective over", "different microbatches"):
        call(lambda p, x: loss(p, x - fshard.pmean(x, mesh)))
    with refused("cannot be differentiated"):
        fshard.grad(lambda p: fshard.reproducible(loss, 2)(p, x)[0])(params)
    with refused("compile=True"):
        fshard.jit(fshard.reproducible(loss, 2), compile=True)(params, x)
    with refused("negative or not finite"):
        call(loss, weight=lambda _: -math.inf)
