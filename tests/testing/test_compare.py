"""`compare`: its report, the models that it must handle, and bad input."""

import json
import os
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fshard
from fshard.cli.diff.models import Data, stack
from fshard.testing import assert_matches, compare

from support.pool import on, run


def mlp():
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))


def squares(model, batch):
    return model(batch).square().mean()


def batches(mesh, count=2):
    source = torch.Generator().manual_seed(mesh.rank)
    return [torch.randn(4, 3, generator=source) for _ in range(count)]


def frozen_trunk_report(mesh):
    return compare(*stack(["linear", "no_grad", "linear"], 4, Data(1), mesh), mesh)


def test_the_report_lists_both_sides_and_flags_a_needless_gather_alike_on_all_ranks():
    report, other = run(2, frozen_trunk_report)
    assert report == other and report.ok and report.first_divergence is None
    # FSDP2 prefetches the trunk for a backward that it does not have.
    (wasted,) = report.redundant_gathers
    assert (wasted.unit, wasted.gathers, wasted.needed) == ("layers.1", 2, 1)
    assert wasted.wasted_bytes == (4 * 4 + 4) * 4
    reduced = [one.serves for one in report.collectives["fsdp2"] if one.kind == "reduce_scatter"]
    assert reduced == ["layers.2", "layers.0", "the root"]
    row = next(line for line in str(report).splitlines() if line.startswith("reduce_scatter"))
    # The peer pads the embedding's 11 rows to 12.
    assert row.split()[1:] == ["1", "380", "B", "3", "400", "B"]
    assert json.loads(report.to_json())["redundant_gathers"][0]["unit"] == "layers.1"


def test_every_peer_runs_in_a_process_that_has_no_group():
    mesh = fshard.make_mesh()
    for peer in ("fsdp2", "fsdp1", "ddp", "single"):
        assert_matches(mlp, squares, batches(mesh), mesh, peer=peer, jit=False)
        assert not dist.is_initialized()


@pytest.mark.parametrize(
    "peer, options, reason",
    [
        ("fsdp1", {"offload": "host"}, "needs a GPU"),
        ("fsdp2", {"offload": "disk"}, "no offload to disk"),
        ("ddp", {"dtype": torch.bfloat16}, "dtype"),
    ],
)
def test_what_a_peer_cannot_run_is_not_a_pass(peer, options, reason):
    mesh = fshard.make_mesh(device="cpu")
    report = compare(mlp, squares, batches(mesh), mesh, peer=peer, **options)
    assert not report.ok and report.first_divergence is None and reason in report.not_run
    with pytest.raises(AssertionError, match="NOT RUN"):
        assert_matches(mlp, squares, batches(mesh), mesh, peer=peer, **options)


@pytest.mark.parametrize("peer", ["fsdp2", "fsdp1", "ddp"])
@on(2)
def test_a_peer_that_raises_on_one_rank_is_a_result_on_all(mesh, peer):
    def loss(model, batch):
        in_ddp = nn.parallel.DistributedDataParallel._active_ddp_module is not None
        is_peer = in_ddp or any(part._forward_hooks for part in model.modules())
        if is_peer and mesh.rank == 1:
            raise ValueError("only here")
        return squares(model, batch)

    found = compare(mlp, loss, batches(mesh), mesh, peer=peer).first_divergence
    assert (found.quantity, found.wrong) == ("exception", peer)
    assert found.detail == "on rank 1, ValueError: only here"
    assert_matches(mlp, squares, batches(mesh), mesh, peer=peer, jit=False)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(2))

    def forward(self, x):
        return torch.stack([self.experts[int(row[0] > 0)](row) for row in x])


@on(2)
def test_a_model_that_branches_on_data_is_compared_without_jit(mesh):
    data = [torch.full((1, 3), mesh.rank - 0.25) * (1 + torch.rand(1, 3))]
    report = assert_matches(Experts, squares, data, mesh, peer="single")
    assert "fshard" not in report.collectives and "lazy gathering" in report.notes[0]
    assert len(report.notes) == 1
    # Each rank of FSDP2 gathers its own expert from the shards of two different ones.
    assert compare(Experts, squares, data, mesh).first_divergence.wrong == "fsdp2"
    found = compare(Experts, squares, data, mesh, peer="single", jit=True).first_divergence
    assert (found.quantity, found.wrong) == ("exception", "fshard")


class Centred(nn.Linear):
    """It makes a buffer on its first call, and counts its calls."""

    def __init__(self):
        super().__init__(3, 3)
        self.register_buffer("centre", None)
        self.calls = 0

    def forward(self, x):
        self.centre = x.mean(0).detach() if self.centre is None else self.centre / 2
        self.calls += 1
        return super().forward(x - self.centre) * self.calls


@pytest.mark.parametrize("peer", ["fsdp2", "single"])
@on(2)
def test_state_that_a_call_makes_is_each_ranks_own(mesh, peer):
    assert_matches(Centred, squares, batches(mesh, 3), mesh, peer=peer)


@on(2)
def test_draws_from_pythons_generator_are_the_same_on_all_sides(mesh):
    def loss(model, x):
        return squares(model, x * random.random())

    report = assert_matches(mlp, loss, batches(mesh), mesh)
    assert "without jit" in report.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("peer", ["fsdp2", "single"])
@on(2)
def test_batch_norm_and_dropout_agree_through_microbatches(mesh, peer):
    def make_model():
        return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 2))

    data = [torch.randn(10, 3) + mesh.rank for _ in range(2)]
    options = {"microbatches": 2, "optimizer": "adamw", "jit": True}
    report = assert_matches(make_model, squares, data, mesh, peer=peer, **options)
    assert any("in turn" in note for note in report.notes) == (peer == "single")


@on(2)
def test_a_summed_loss_differs_from_one_process_and_is_only_noted_against_a_wrapper(mesh):
    arguments = mlp, lambda model, x: model(x).square().sum(), batches(mesh, 1), mesh
    assert compare(*arguments, peer="single", jit=False).first_divergence.error == pytest.approx(
        0.5
    )
    assert "not a mean over rows" in assert_matches(*arguments, peer="ddp", jit=False).notes[0]


@on(2)
def test_a_loss_that_is_nan_on_both_sides_is_not_a_pass(mesh):
    report = compare(mlp, squares, [torch.full((2, 3), torch.nan)], mesh, peer="ddp", jit=False)
    assert "not finite" in report.first_divergence.detail
    assert json.loads(report.to_json())["first_divergence"]["error"] is None


@on(2)
def test_weights_that_no_seed_controls_are_made_equal_on_all_sides_and_ranks(mesh):
    def make_model():
        torch.manual_seed(int.from_bytes(os.urandom(4)))
        return mlp()

    assert_matches(make_model, squares, batches(mesh), mesh, jit=False)


@on(2)
def test_the_callers_model_batches_and_generators_are_left_alone(mesh):
    model, data = mlp(), batches(mesh)
    kept = [*model.parameters(), *data]
    before, python = [x.clone() for x in (*kept, torch.get_rng_state())], random.getstate()
    assert_matches(lambda: model, lambda m, x: squares(m, x.mul_(2)), data, mesh, jit=False)
    assert all(map(torch.equal, before, (*kept, torch.get_rng_state())))
    assert random.getstate() == python and type(model) is nn.Sequential


def with_random_scale():
    model = mlp()
    model.scale = random.SystemRandom().random()
    return model


def wider_each_time():
    widths = iter(range(2, 9))
    return lambda: nn.Linear(3, next(widths))


@on(2)
def test_bad_input_raises_on_every_rank_with_its_cause(mesh):
    good = {"make_model": mlp, "loss": squares, "batches": batches(mesh), "mesh": mesh}
    for change, cause in [
        ({"peer": "zero3"}, "no peer 'zero3'.*fsdp2, fsdp1, ddp, single"),
        ({"batches": []}, "batches is empty"),
        ({"batches": batches(mesh, mesh.rank)}, "batches is empty"),
        ({"batches": batches(mesh, 1 + mesh.rank)}, "number of batches is 1 on rank 0 but 2"),
        ({"prefetch": 1 + mesh.rank}, "same options"),
        ({"precision": "bf16"}, "no option precision.*dtype"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"microbatches": 0}, "microbatches is 0"),
        ({"microbatches": 5}, "too few for 5 microbatches"),
        ({"narrow_reduce": True}, "a dtype with it"),
        ({"blocks": nn.Conv1d}, "no submodule"),
        ({"make_model": mlp()}, "must be a function"),
        ({"make_model": nn.Tanh}, "no parameter to train"),
        ({"make_model": wider_each_time()}, 'Two builds differ in leaf "bias"'),
        ({"make_model": with_random_scale}, 'attribute "scale"'),
        ({"loss": lambda model, x: model(x)}, "Return one scalar"),
        ({"loss": lambda model, x: squares(model, x) * (1 // mesh.rank)}, "ZeroDivisionError"),
        ({"mesh": None}, "whole mesh"),
    ]:
        with pytest.raises(fshard.FshardError, match=cause):
            compare(**good | change)
