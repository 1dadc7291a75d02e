"""`from_module` without `jit`, on CUDA's own kernels: it sees what they write, and never waits."""

import pytest
import torch
import transformers
from torch import nn
from torch.ao import quantization

import fshard

from support.null_device import log


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(8))
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        self.total.data.add_(x.detach().sum((0, 2, 3)))
        return x * self.table[:, None, None]


def changes_and_waits(mesh, model, loss, lazy):
    apply, params, _, buffers = fshard.from_module(model.to(mesh.device))
    params = fshard.shard(params, mesh)
    gradient = fshard.grad(fshard.fsdp(lambda p: loss(apply, p, buffers), lazy=lazy), has_aux=True)
    gradient(params)
    with log.logged() as calls:
        _, changed = gradient(params)
    return set(changed), len(calls.names("wait"))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_undeclared_writes_are_seen_and_reads_are_not(mesh, training, lazy):
    def loss(apply, params, buffers):
        y, changed = apply(params, buffers, torch.ones(4, 8, 8, 8, device=mesh.device))
        return y.sum(), changed

    layers = nn.Linear(8, 8), Counting(), nn.BatchNorm2d(8), nn.Flatten(), nn.BatchNorm1d(512)
    names = ("running_mean", "running_var", "num_batches_tracked")
    statistics = {f"{i}.{name}" for i in (2, 4) for name in names if training}
    with torch.backends.cudnn.flags(enabled=False):  # Its batch norm needs a real device.
        found = changes_and_waits(mesh, nn.Sequential(*layers).train(training), loss, lazy)
    assert found == ({"1.total", *statistics}, 0)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_llama_changes_nothing(mesh, dtype, lazy):
    def loss(apply, params, buffers):
        ids = torch.zeros(1, 64, dtype=torch.int64, device=mesh.device)
        output, changed = apply(params, buffers, input_ids=ids, labels=ids, use_cache=True)
        return output.loss, changed

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=256)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    assert changes_and_waits(mesh, model, loss, lazy) == (set(), 0)


def test_an_observer_may_grow_its_buffers(mesh):
    observer = quantization.FusedMovingAvgObsFakeQuantize(
        observer=quantization.MovingAveragePerChannelMinMaxObserver, ch_axis=0
    )
    apply, params, _, buffers = fshard.from_module(observer.to(mesh.device))
    _, changed = apply(params, buffers, torch.ones(3, 4, device=mesh.device))
    assert changed["scale"].shape == (3,)
