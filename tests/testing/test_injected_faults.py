"""The tester finds real faults. Each is put back into torch's FSDP for the length of one test."""

import dataclasses
import inspect
import math
import pkgutil
from unittest import mock

import pytest
import torch
from torch import nn

import fshard
from fshard.cli.diff.models import Data, stack
from fshard.testing import assert_matches, compare

from support.pool import on

FSDP1 = "torch.distributed.fsdp"
FSDP2 = "torch.distributed.fsdp._fully_shard"


def reported(fault, mesh, kinds=("linear", "linear"), **options):
    """The report under `fault`, given that there is no divergence without it."""
    made = stack(kinds, 4, Data(steps=2), mesh)
    options = {"jit": False, **options}
    assert_matches(*made, mesh, **options)
    with fault:
        report = compare(*made, mesh, **options)
    assert not report.ok
    return report


def caught(*args, **options):
    return reported(*args, **options).first_divergence


def wrapping(target, wrapper):
    """A patch that calls `wrapper(original, ...)` in place of the function at `target`."""
    original = pkgutil.resolve_name(target)
    return mock.patch(target, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


def summary(found):
    return found.step, found.quantity, found.leaf, found.wrong


@on(2)
def test_weights_prefetched_under_no_grad_are_caught_without_a_gradient(mesh):
    # pytorch/pytorch#116792: the views of a prefetched unit were made in the caller's grad mode.
    fault = wrapping(
        f"{FSDP1}._flat_param.FlatParamHandle._use_unsharded_views",
        lambda original, *args, **kwargs: inspect.unwrap(original)(*args, **kwargs),
    )
    found = caught(fault, mesh, ("linear", "no_grad", "linear"), peer="fsdp1")
    assert summary(found) == (1, "gradient", "layers.2.linear.weight", "fsdp1")
    assert "missing in fsdp1" in found.detail


@on(2)
def test_a_prefetch_order_spoiled_by_evaluation_is_caught(mesh):
    # pytorch/pytorch#110138: the index 0 read as "not recorded yet".
    def record(original, order, handle, is_training):
        if handle and order.is_first_iter and not handle._pre_forward_order_index:
            handle._pre_forward_order_index = None
        original(order, handle, is_training)

    fault = wrapping(f"{FSDP1}._exec_order_utils._ExecOrderData.record_pre_forward", record)
    found = caught(fault, mesh, peer="fsdp1", reshard=False, evaluate_first=3)
    assert summary(found) == (1, "schedule", "layers.0", "fsdp1")
    assert "a fresh one runs all_gather of layers.0" in found.detail


def hooks_with_side_effects():
    # pytorch/pytorch#134997: hooks inside the checkpointed region changed FSDP's state.
    def shard(original, module, **kwargs):
        state = original(module, **kwargs)._get_fsdp_state()

        def hook(*_):
            state._training_state = type(state._training_state).IDLE

        if hasattr(module, "linear"):
            module.linear.register_forward_pre_hook(hook)

    return wrapping(f"{FSDP1}.fully_shard", shard)


@pytest.mark.slow
@on(2)
def test_hooks_that_stop_remat_from_compiling_are_caught(mesh):
    with hooks_with_side_effects():
        report = compare(*stack(["linear"], 4, Data(1), mesh), mesh, remat=True, compile=True)
    found = report.first_divergence
    assert summary(found) == (0, "exception", "", "fsdp2")
    assert "side effect" in found.detail.lower()


@pytest.mark.long
@on(2)
def test_remat_compiles_on_both_sides_until_hooks_have_side_effects(mesh):
    found = caught(hooks_with_side_effects(), mesh, ["linear"], remat=True, compile=True, jit=True)
    assert summary(found) == (0, "exception", "", "fsdp2")


@on(2)
def test_inputs_cast_under_no_grad_are_caught_without_a_gradient(mesh):
    # pytorch/pytorch#90921
    fault = wrapping(
        f"{FSDP1}._runtime_utils._cast_forward_inputs",
        lambda original, *args, **kwargs: torch.no_grad()(original)(*args, **kwargs),
    )
    found = caught(fault, mesh, peer="fsdp1", dtype=torch.bfloat16)
    assert summary(found) == (0, "input gradient", "batch.features", "fsdp1")
    assert found.error == math.inf


@on(2)
def test_offload_that_overwrites_accumulated_gradients_is_caught(mesh):
    # pytorch/pytorch#100180, with sync. It is put into FSDP2, whose offload runs without a GPU.
    def reduce(original, params, *args, **kwargs):
        for param in params:
            if param.offload_to_cpu:
                param.sharded_param.grad = None
        return original(params, *args, **kwargs)

    fault = wrapping(f"{FSDP2}._fsdp_param_group.foreach_reduce", reduce)
    found = caught(fault, mesh, offload="host", microbatches=2)
    assert summary(found) == (0, "gradient", "embedding.weight", "fsdp2")


@on(2)
def test_offload_that_cannot_hold_an_unreduced_gradient_is_caught(mesh):
    # The same, without sync: the full gradient was offloaded into a buffer of the shard's size.
    def keep(original, param):
        if param.offload_to_cpu:
            torch.empty(param.sharded_size).copy_(param.unsharded_param.grad)
        original(param)

    fault = wrapping(f"{FSDP2}._fsdp_param.FSDPParam.to_accumulated_grad_if_needed", keep)
    found = caught(fault, mesh, offload="host", microbatches=2, reduce="once")
    assert summary(found) == (0, "exception", "", "fsdp2")
    assert "must match the size" in found.detail


@on(2)
def test_one_percent_in_one_gradient_of_the_peer_is_caught_and_measured(mesh):
    def reduce(original, params, grads, *args, **kwargs):
        for param, grad in zip(params, grads, strict=True):
            if param._param_fqn == "layers.1.linear.bias":
                grad.mul_(1.01)
        return original(params, grads, *args, **kwargs)

    found = caught(wrapping(f"{FSDP2}._fsdp_param_group.foreach_reduce", reduce), mesh)
    assert summary(found) == (0, "gradient", "layers.1.linear.bias", "fsdp2")
    assert found.error == pytest.approx(0.01, rel=0.02)


@on(2)
def test_one_percent_in_one_gradient_of_fshard_is_blamed_on_fshard(mesh):
    def skewed(original, *args):
        def loss(weights, *rest):
            name = "layers.0.linear.weight"
            tilted = fshard.from_local(_Tilt.apply(weights[name].local), weights[name])
            return original(*args)(weights | {name: tilted}, *rest)

        return loss

    fault = wrapping("fshard.testing.runners.fshard_runner._sharded", skewed)
    report = reported(fault, mesh, peer="ddp")
    assert summary(report.first_divergence) == (0, "gradient", "layers.0.linear.weight", "fshard")
    assert summary(report.first_module) == (0, "gradient", "layers.0.linear", "fshard")


class _Tilt(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad * 1.01)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@on(2)
def test_one_percent_in_the_learning_rate_is_caught_in_the_parameters(mesh, optimizer):
    def make(original, options):
        return original(dataclasses.replace(options, lr=options.lr * 1.01))

    fault = wrapping("fshard.testing.options.Options.our_optimizer", make)
    found = caught(fault, mesh, peer="ddp", optimizer=optimizer)
    assert summary(found) == (0, "parameter", "embedding.weight", "fshard")


@on(2)
def test_fsdp2_differs_from_one_process_when_ranks_have_unequal_batches(mesh):
    made = stack(["linear"], 4, Data(steps=1, rows=2 + 3 * mesh.rank), mesh)
    report = compare(*made, mesh, jit=False)
    assert summary(report.first_divergence) == (0, "loss", "", "both")
    assert "2, 5 rows" in str(report)
    assert compare(*made, mesh, peer="single", jit=False).first_divergence.wrong == "fshard"
    assert_matches(*made, mesh, weight=lambda batch: len(batch["tokens"]), jit=True)


@on(2)
def test_statistics_updated_twice_by_torchs_checkpoint_are_caught(mesh):
    def make_model():
        return nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)))

    batches = [torch.randn(6, 3) + mesh.rank]
    report = compare(make_model, lambda m, x: m(x).square().mean(), batches, mesh, remat=True)
    assert summary(report.first_divergence) == (0, "buffer", "1.0.running_mean", "fsdp2")
