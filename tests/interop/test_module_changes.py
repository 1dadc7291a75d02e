"""Train and eval mode, changes to a module after `from_module`, and modules of unusual kinds."""

import contextlib
import copy
import gc
import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.ao import quantization

import fshard

from support.oracle import MODES, close, eager, lazy, randn, refused
from support.pool import on, on_both


class Scale(nn.Module):
    factor = 2

    def __init__(self):
        super().__init__()
        self.function, self.shifts = torch.tanh, [1.0, torch.tensor(2.0)]

    def forward(self, x):
        return self.function(x) * self.factor + sum(self.shifts) + getattr(self, "extra", 0)


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), Scale()).double()


def drawn(f, *args):
    torch.manual_seed(0)
    return f(*args)


CHANGES = {
    "mode": lambda m: m.eval(),
    "one mode": lambda m: m[1].eval(),
    "number": lambda m: setattr(m[2], "p", 0.0),
    "function": lambda m: setattr(m[3], "function", torch.sin),
    "list": lambda m: m[3].shifts.append(2.0),
    "tensor": lambda m: m[3].shifts.__setitem__(1, torch.tensor(3.0)),
    "class attribute": lambda m: setattr(m[3], "factor", 3),
    "new attribute": lambda m: setattr(m[3], "extra", 3),
    "forward": lambda m: setattr(m[3], "forward", torch.sin),
    "submodule": lambda m: m.__setitem__(2, nn.Identity()),
    "new submodule": lambda m: m.append(nn.Tanh()),
    "hook": lambda m: m[0].register_forward_hook(lambda *args: 0 * args[2]),
    "no bias": lambda m: setattr(m[0], "bias", None),
    "frozen": lambda m: m[0].requires_grad_(False),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_from_module_is_refused_even_by_a_cached_plan(name):
    x = randn(3, 4, seed=0)
    for mode in MODES:
        apply, params, _, buffers = fshard.from_module(model := network())
        f = mode(lambda params: apply(params, buffers, x)[0])
        f(params)
        CHANGES[name](model)
        for _ in range(2):
            with refused(r"apply\.eval\(\)" if "mode" in name else r"apply\.method"):
                f(params)


def test_calling_the_module_or_changing_its_tensors_is_no_change():
    apply, params, _, buffers = fshard.from_module(model := network())
    params, buffers = copy.deepcopy((params, buffers))
    expected = drawn(model, x := randn(3, 4, seed=0))
    model.load_state_dict(network().state_dict())
    model.to("meta")
    close(drawn(apply, params, buffers, x)[0], expected)


def test_nor_is_what_torch_keeps_beside_a_weight():
    model, x = (
        nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.GRU(4, 4)),
        torch.ones(1, 4),
    )
    apply, params, _, buffers = fshard.from_module(model)
    params, buffers = copy.deepcopy((params, buffers))
    expected = model(x)
    model.to("meta")
    close(apply(params, buffers, x)[0], expected, 1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_from_module_once_in_each_mode(mode):
    model, x = network(), randn(3, 4, seed=0)
    expected = drawn(copy.deepcopy(model), x), copy.deepcopy(model).eval()(x)
    train, params, _, buffers = fshard.from_module(model)
    evaluate = fshard.from_module(model.eval())[0]
    for training in (False, True, False):
        model.train(training)
        close(tuple(drawn(mode(f), params, buffers, x)[0] for f in (train, evaluate)), expected)
    del evaluate
    gc.collect()
    close(drawn(mode(train), params, buffers, x)[0], expected[0])


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


@on_both(2)
def test_train_and_eval_give_the_same_function_in_either_mode(mesh):
    x = randn(3, 4, seed=0)
    for cls, start, remat in [(nn.Sequential, True, ()), (FrozenNorm, False, nn.BatchNorm1d)]:
        model = cls(*network()).to(mesh.device).train(start)
        apply, params, _, buffers = fshard.from_module(model, remat=remat)
        p = fshard.shard(params, mesh)
        for mode, training in itertools.product(MODES, (False, True)):
            twin = copy.deepcopy(model).train(training)
            expected = drawn(twin, x)
            chosen = apply.eval().train() if training else apply.eval()
            model.eval()  # Where the mode has been said, the module's own is of no account.
            output, changed = drawn(mode(fshard.fsdp(chosen.method("forward"))), p, buffers, x)
            close((output, buffers | changed), (expected, dict(twin.named_buffers())))
            assert bool(changed) == (training and cls is nn.Sequential)
        model.train(start)
        output = drawn(apply, params, buffers, x)[0]
        close(output, drawn(model, x))


def per_channel():
    return quantization.FusedMovingAvgObsFakeQuantize(
        observer=quantization.MovingAveragePerChannelMinMaxObserver,
        dtype=torch.qint8,
        qscheme=torch.per_channel_symmetric,
        quant_min=-128,
        quant_max=127,
    )


def normed():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))


UNUSUAL = {
    "scripted": lambda: torch.jit.script(normed()),
    "traced": lambda: torch.jit.trace(nn.Linear(4, 4), torch.ones(3, 4)),
    "fx": lambda: torch.fx.symbolic_trace(normed()),
    "fake quantization": quantization.FusedMovingAvgObsFakeQuantize,
    "fake quantization by channel": per_channel,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", UNUSUAL)
@on(2)
def test_unusual_submodules_train(mesh, kind):
    for jit, fsdp in [(eager, fshard.fsdp), (fshard.jit, fshard.fsdp), (eager, lazy)]:
        model = nn.Sequential(nn.Linear(4, 4), UNUSUAL[kind]())
        apply, params, _, buffers = fshard.from_module(model)
        p, buffers = fshard.shard(params, mesh), copy.deepcopy(buffers)

        def loss(p, buffers, x):
            y, changed = apply(p, buffers, x)
            return y.sin().sum(), changed

        gradient = jit(fshard.grad(fsdp(loss), has_aux=True))
        for step in range(3):
            grads, changed = gradient(p, buffers, x := randn(3, 4, seed=step, dtype=torch.float32))
            buffers |= changed
            model.zero_grad()
            model(x).sin().sum().backward()
            close(grads, {name: w.grad for name, w in model.named_parameters()}, 1e-5)
            close(buffers, dict(model.named_buffers()), 1e-5)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def test_a_scripted_module_has_modes_keeps_no_tensor_and_may_not_assign():
    model, x = torch.jit.script(normed()), torch.randn(3, 4)
    apply, params, _, buffers = fshard.from_module(model)
    params, buffers = copy.deepcopy((params, buffers))
    expected = model.eval()(x).detach()
    storages = [weakref.ref(w.untyped_storage()) for w in model.parameters()]
    del model
    gc.collect()
    assert not any(ref() is not None for ref in storages)
    close(apply.eval()(params, buffers, x), (expected, {}), 1e-6)
    with refused("Counting", "torch.jit.script"):
        fshard.from_module(nn.Sequential(torch.jit.script(Counting())))


class Hidden(nn.Linear):
    """Reads one buffer, and writes another where its version does not show it."""

    def __init__(self):
        super().__init__(4, 4, dtype=torch.float64)
        self.register_buffer("table", torch.arange(4.0))
        self.register_buffer("total", torch.zeros(4, dtype=torch.float64))

    def forward(self, x):
        self.total.data.add_(x.detach().sum(0))
        return super().forward(x + self.table.to(x.dtype))


@contextlib.contextmanager
def no_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@on("sim 2")
def test_a_gradient_never_waits_for_the_gpu_and_carries_just_what_changed(mesh):
    model, x = nn.Sequential(Hidden(), *network()).to(mesh.device), randn(3, 4, seed=0)
    apply, params, _, buffers = fshard.from_module(model)
    p = fshard.shard(params, mesh)
    for fsdp, training in itertools.product((fshard.fsdp, lazy), (True, False)):

        def loss(p):
            y, changed = apply.train(training)(p, buffers, x)
            return y.sum(), changed

        with no_waits():
            _, changed = fshard.grad(fsdp(loss), has_aux=True)(p)
        twin = copy.deepcopy(model).train(training)
        twin(x)
        close(changed, {k: y for k, y in twin.named_buffers() if not y.equal(buffers[k])})
