"""`compare(peer=wrap)`: set-ups that are right agree, and mistakes are laid at the peer's door."""

import functools
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import fshard
from fshard.testing import assert_matches, compare

from support import pool
from support.oracle import refused
from support.pool import on, on_both, slow


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(3, 4), nn.Linear(4, 3, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.blocks(x))


def squares(model, x):
    return model(x).float().square().mean()


def batches(mesh, count=2):
    source = torch.Generator().manual_seed(mesh["shard"].rank)
    return [torch.randn(4, 3, generator=source) for _ in range(count)]


def compared(mesh, peer, **options):
    return compare(Net, squares, batches(mesh), mesh, peer=peer, **{"jit": False} | options)


def fsdp2(model, **kwargs):
    kwargs.setdefault("mesh", init_device_mesh(pool.DEVICE.type, (dist.get_world_size(),)))
    for unit in (*model.blocks, model):
        fully_shard(unit, **kwargs)
    return model


def fsdp1(model, orig=True):
    wrap = functools.partial(FullyShardedDataParallel, device_id=pool.DEVICE, use_orig_params=orig)
    model.blocks = nn.Sequential(*map(wrap, model.blocks))
    return wrap(model)


def flat(model):
    return fsdp1(model, orig=False)


def checkpointed(model):
    model.blocks = nn.Sequential(*map(checkpointing.checkpoint_wrapper, model.blocks))
    return fsdp2(model)


def compiled(model):
    return torch.compile(DistributedDataParallel(model), backend="aot_eager")


def grouped(model):
    """The head has a rate of its own, and no decay."""
    named = dict(model.named_parameters())
    blocks = [x for name, x in named.items() if "blocks" in name]
    head = [x for name, x in named.items() if "blocks" not in name]
    groups = [{"params": blocks}, {"params": head, "weight_decay": 0, "lr": 0.03}]
    return torch.optim.AdamW(groups, lr=0.01, weight_decay=0.3)


@pytest.mark.parametrize(
    "wrap",
    [fsdp2, flat, DistributedDataParallel] + [slow(x) for x in (fsdp1, checkpointed, compiled)],
)
@on(2)
def test_right_set_ups_agree_with_their_own_optimizers(mesh, wrap):
    def peer(model):
        model = wrap(model)
        return model, grouped(model)

    report = compared(mesh, peer, microbatches=2, reduce="once", clip=0.1)
    assert report.ok and report.steps == 2 and not report.notes, report
    assert sum(one.sent_bytes for one in report.collectives["peer"]) > 0
    assert compared(mesh, wrap).ok


def with_own_step(divide=True, zero=True, clip=nn.utils.clip_grad_norm_, wrap=fsdp2):
    def setup(model):
        model = wrap(model)
        optimizer = torch.optim.NAdam(model.parameters(), 0.01, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)

        def step(batch):
            total = 0
            for piece in batch.chunk(2):
                value = squares(model, piece)
                (value / 2 if divide else value).backward()
                total += value.detach() / 2
            if clip:
                clip(model.parameters(), 0.1)
            optimizer.step()
            scheduler.step()
            if zero:
                optimizer.zero_grad()
            return total

        return model, optimizer, step

    return setup


@pytest.mark.slow
@on_both(2)
def test_an_own_step_with_a_scheduler_agrees_under_jit(mesh):
    report = compared(mesh, with_own_step(), microbatches=2, clip=0.1, jit=True)
    assert report.ok, report


def optimizer_built_first(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return fsdp2(model), optimizer


def root_left_out(model):
    grid = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in model.blocks:
        fully_shard(block, mesh=grid)
    return model


def reentrant_checkpoints(model):
    """No block's input needs a gradient, so their weights get none."""
    how = checkpointing.CheckpointImpl.REENTRANT
    model.blocks = nn.Sequential(*(checkpointing.checkpoint_wrapper(x, how) for x in model.blocks))
    return fsdp2(model)


def one_block_in_half(model):
    policy = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
    grid = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.blocks[1], mesh=grid, mp_policy=policy)
    return fully_shard(model, mesh=grid)


MISTAKES = {
    "optimizer built before wrapping": (optimizer_built_first, {}, (0, "parameter"), None),
    "root not sharded": (root_left_out, {}, (0, "gradient"), ("head", "gradient")),
    "reentrant checkpoint": (
        reentrant_checkpoints,
        {"input_grads": False},
        (0, "gradient"),
        ("blocks.1.down", "gradient"),
    ),
    "stray precision": (one_block_in_half, {}, (0,), ("blocks.1.up", "output")),
    "FSDP1 clipped by its shard's norm": (
        with_own_step(wrap=fsdp1),
        {"microbatches": 2, "clip": 0.1},
        (0, "gradient"),
        ("head", "gradient"),
    ),
    "microbatches not averaged": (
        with_own_step(divide=False, clip=None),
        {"microbatches": 2},
        (0, "gradient"),
        ("head", "output gradient"),
    ),
    "gradients not zeroed": (
        with_own_step(zero=False, clip=None),
        {"microbatches": 2},
        (1, "gradient"),
        ("head", "gradient"),
    ),
}


@pytest.mark.parametrize(
    "mistake",
    [pytest.param(x, marks=[pytest.mark.slow] if i > 4 else []) for i, x in enumerate(MISTAKES)],
)
@on(2)
def test_a_users_mistake_is_caught_and_the_peer_is_named(mesh, mistake):
    peer, options, when, module = MISTAKES[mistake]
    report = compared(mesh, peer, **options)
    found, first = report.first_divergence, report.first_module
    assert (found.step, found.quantity)[: len(when)] == when, report
    assert {x.wrong for x in report.divergences} == {peer.__name__}, report
    assert (first and (first.leaf, first.quantity)) == module, report
    assert bool(json.loads(report.to_json())["first_module"]) == bool(module)
    assert ("before wrapping" in str(report)) == (peer is optimizer_built_first)


def two_axes(model):
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))
    for block in model.blocks:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(block, grid["tensor"], plan)
    return fsdp2(model, mesh=grid["shard"])


@pytest.mark.slow
@on("2x2")
def test_tensor_parallel_ranks_share_a_batch_and_its_random_draws(mesh):
    def dropped(model, x):
        return squares(model, nn.functional.dropout(x))

    def by_columns(model):
        apply, params, frozen, buffers = fshard.from_module(model)
        rule = lambda path, x: {"shard": 0, "tensor": -1}  # noqa: E731
        return apply, fshard.shard(params, mesh, rule=rule), frozen, buffers

    mesh = fshard.make_mesh({"shard": 2, "tensor": 2}, device="cpu")
    options = {"peer": two_axes, "clip": 0.1, "optimizer": "adamw"}
    report = assert_matches(Net, dropped, batches(mesh), mesh, ours=by_columns, **options)
    # Each block sums its 4 x 3 activations once in forward, and once in backward.
    sums = [x for x in report.collectives["two_axes"] if x.kind == "all_reduce"]
    assert [(x.nbytes, x.sent_bytes) for x in sums] == [(48, 48)] * 4

    unshared = [torch.randn(4, 3) + mesh.rank]
    report = compare(Net, squares, unshared, mesh, peer=two_axes, jit=False)
    assert report.first_divergence.wrong == "two_axes"
    assert (report.first_module.leaf, report.first_module.quantity) == ("blocks.0.down", "output")


@on(2)
def test_a_weight_with_no_gradient_is_no_fault_of_a_decaying_optimizer(mesh):
    def make_model():
        model = Net()
        model.spare = nn.Linear(1, 1)
        return model

    def peer(model):
        return fsdp2(model), torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5)

    report = assert_matches(make_model, squares, batches(mesh), mesh, peer=peer, jit=False)
    assert "spare.weight, spare.bias had no gradient" in report.notes[0]


@on(2)
def test_ranks_that_part_ways_under_ddp_are_a_result_and_no_hang(mesh):
    def peer(model):
        model = DistributedDataParallel(model)
        model.require_backward_grad_sync = mesh.rank == 0
        return model

    found = compared(mesh, peer).first_divergence
    assert (found.quantity, found.wrong) == ("exception", "peer")
    assert compared(mesh, DistributedDataParallel).ok


@on(2)
def test_set_ups_that_cannot_be_compared_say_why(mesh):
    def with_sgd(model):
        return model, torch.optim.SGD(model.parameters())

    for wrap in (fsdp2, fsdp1, DistributedDataParallel):
        with refused("already wrapped", "as the peer"):
            compare(lambda: wrap(Net()), squares, batches(mesh), mesh)
    for peer, options, words in [
        (lambda model: None, {}, ["returned NoneType", "Return the wrapped model"]),
        (lambda model: model if mesh.rank else [model], {}, ["returned list"]),
        (with_sgd, {"lr": 0.5}, ["Leave out lr"]),
        (Net(), {}, ["no peer that is a Net"]),
        (fsdp2, {"ours": fshard.from_module}, ["no Sharded", "blocks.0.down.weight"]),
    ]:
        with refused(*words):
            compared(mesh, peer, **options)
    report = compared(mesh, lambda model: (model, torch.optim.Adafactor(model.parameters())))
    assert not report.ok and "Adafactor" in report.not_run
    found = compared(mesh, lambda model: (*with_sgd(model), lambda batch: 0)).first_divergence
    assert found.wrong == "peer" and "did not call" in found.detail
