import copy
import functools
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fshard
from fshard import optim

from support.oracle import MODES, batches, close, paths, randn, refused
from support.pool import long, on


def grads_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def weights_of(model):
    return {name: p.detach() for name, p in model.named_parameters()}


class Transformer(nn.Module):
    def __init__(self, vocabulary=7, width=4, depth=2):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 3 * width, 0.0, batch_first=True, bias=False)
            for _ in range(depth)
        )
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids[:, :-1])
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), ids[:, 1:].flatten())


def train_module(model, data):
    adamw, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01), []
    for batch in data:
        adamw.zero_grad()
        losses.append(model(batch))
        losses[-1].backward()
        adamw.step()
    return torch.stack(losses).detach()


def train_ours(mesh, mode, model, data):
    apply, params, frozen, buffers = fshard.from_module(model)
    (params, frozen), adamw = (fshard.shard(t, mesh) for t in (params, frozen)), optim.adamw(0.01)
    gradient = fshard.value_and_grad(fshard.fsdp(lambda p, f, x: apply(p | f, buffers, x)[0]))

    def step(params, moments, frozen, batch):
        loss, grads = gradient(params, frozen, batch)
        return *adamw.step(params, grads, moments), loss

    step, moments, losses = mode(step, donate=(0, 1)), adamw.init(params), []
    for batch in data:
        params, moments, loss = step(params, moments, frozen, batch)
        losses.append(loss)
    plan = fshard.jit(step).plan(params, moments, frozen, batch)
    return torch.stack(losses), params | frozen, moments, plan


@pytest.mark.slow
@on(2, long("sockets 3"), "2x2")
def test_twenty_steps_on_a_tied_transformer_follow_fsdp2_and_one_process(mesh):
    model, data = Transformer().double(), torch.randint(7, (20, mesh.size, 2, 6))
    single, hooked = copy.deepcopy(model), copy.deepcopy(model)
    expected = train_module(single, data.flatten(1, 2))
    names, sizes = zip(*mesh.axes, strict=True)
    for part in (*hooked.blocks, hooked):
        fully_shard(part, mesh=init_device_mesh("cpu", sizes, mesh_dim_names=names))
    peer_losses = fshard.pmean(train_module(hooked, data[:, mesh.rank]), mesh)
    peer = {name: w.full_tensor() for name, w in weights_of(hooked).items()}
    for mode in MODES:
        losses, params, moments, _ = train_ours(mesh, mode, model, data[:, mesh.rank])
        assert "head.weight" not in moments["exp_avg"]
        close((losses, params), (expected, weights_of(single)), 1e-9)
        close((losses, params), (peer_losses, peer), 1e-9)
    assert (single.embed.weight != model.embed.weight).all()


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.bases = nn.ModuleList(nn.Linear(5, 5).requires_grad_(False) for _ in range(3))
        self.downs = nn.ParameterList(torch.randn(2, 5) for _ in range(3))
        self.ups = nn.ParameterList(torch.randn(5, 2) for _ in range(3))

    def forward(self, x):
        for base, down, up in zip(self.bases, self.downs, self.ups, strict=True):
            x = (base(x) + x @ down.T @ up.T).tanh()
        return x.square().mean()


@pytest.mark.slow
@on("sockets 3")
def test_a_frozen_base_is_sharded_unchanged_and_never_reduced(mesh):
    model, data = Adapted().double(), randn(4, 3, 2, 5, seed=0)
    single = copy.deepcopy(model)
    train_module(single, data.flatten(1, 2))
    for mode in MODES:
        _, weights, moments, plan = train_ours(mesh, mode, model, data[:, mesh.rank])
        close(weights, weights_of(single))
        close(weights["bases.0.weight"], model.bases[0].weight.detach(), 0)
        assert len(weights["bases.0.weight"].local) < 5
        assert (
            set(paths(plan, "reduce_scatter")) == set(moments["exp_avg"]) == set(grads_of(single))
        )


class Tangled(nn.Module):
    """Refers to its own parts in every way but through attributes."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d, self.head = (nn.Linear(5, 5) for _ in range(5))
        self.steps = [self.a, lambda x: self.b(x), functools.partial(self.through, layer=self.c)]
        self.aliases = {"scale": self.d.bias}
        self.a.register_forward_hook(lambda module, args, out: out + self.d.weight[0])
        self.register_buffer("table", torch.arange(5.0), persistent=False)
        self.drop = nn.Dropout(0.5)

    def through(self, x, layer):
        return layer(x) * self.aliases["scale"] + self.table

    def forward(self, x):
        for step in self.steps:
            x = step(x).tanh()
        return (self.drop(x) @ self.head.weight.T).square().mean() + self.a.weight.abs().sum()


@on(2)
def test_every_reference_to_a_weight_is_followed_and_none_is_kept(mesh):
    model, xs = Tangled().double().eval(), batches(mesh)
    apply, params, _, buffers = fshard.from_module(model)
    p, buffers = fshard.shard(params, mesh), {"table": buffers["table"].clone()}
    model(torch.cat(xs)).backward()
    expected = grads_of(model) | {"head.bias": torch.zeros(5).double()}
    storages = [weakref.ref(w.untyped_storage()) for w in model.parameters()]
    model.train()
    del model, params
    gc.collect()
    assert not any(ref() is not None for ref in storages)
    for mode in MODES:
        grads, changed = mode(fshard.grad(fshard.fsdp(apply), has_aux=True))(
            p, buffers, xs[mesh.rank]
        )
        close((grads, changed), (expected, {}))


@pytest.mark.parametrize("mode", MODES)
def test_batch_norm_returns_its_statistics_and_takes_narrow_weights(mode):
    model, x = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5)), torch.randn(8, 5)
    twin = copy.deepcopy(model)
    apply, params, _, buffers = fshard.from_module(model)
    expected = twin(x).detach(), dict(twin.named_buffers())
    close(mode(apply)(params, buffers, x), expected, 1e-6)
    output, changed = mode(fshard.cast(apply, torch.bfloat16, argnums=(0, 2)))(params, buffers, x)
    close((output.float(), changed), expected, 0.1)
    assert not buffers["1.running_mean"].any() and model[1].num_batches_tracked == 0
    assert mode(fshard.from_module(model.eval())[0])(params, buffers, x)[1] == {}


@on(2)
def test_python_random_may_skip_layers_but_not_under_jit(mesh):
    model, xs = nn.Sequential(*(nn.Linear(5, 5) for _ in range(6))).double(), batches(mesh)

    def forward(self, x):
        for layer in self:
            x = layer(x) if random.random() < 0.5 else x
        return x.sum()

    model.forward = functools.partial(forward, model)
    apply, params, _, buffers = fshard.from_module(model)
    for rank in (0, 1):
        random.seed(rank)
        (model(xs[rank]) / 2).backward()
    expected = {
        n: torch.zeros_like(params[n]) if g is None else g for n, g in grads_of(model).items()
    }
    gradient = fshard.grad(fshard.fsdp(apply), has_aux=True)
    random.seed(mesh.rank)
    close(gradient(fshard.shard(params, mesh), buffers, xs[mesh.rank])[0], expected)
    with refused("`random`"):
        fshard.jit(gradient)(fshard.shard(params, mesh), buffers, xs[mesh.rank])


def live_tensors():
    return sum(type(x) is torch.Tensor for x in gc.get_objects())


@pytest.mark.slow
@pytest.mark.parametrize("steps", [200, long(2000)])
@on(2)
def test_nothing_piles_up_over_many_steps(mesh, steps):
    model, x, adamw = nn.Linear(5, 5), torch.ones(2, 5), optim.adamw()
    gradient = fshard.value_and_grad(fshard.fsdp(lambda p: (x @ p["weight"] + p["bias"]).sum()))

    def step(p, moments):
        return adamw.step(p, gradient(p)[1], moments)

    raw = dict(model.named_parameters())
    for mode, p in [(m, tree) for m in MODES for tree in (raw, fshard.shard(raw, mesh))]:
        run, state, counts = mode(step), (p, adamw.init(p)), []
        for i in range(steps):
            state = run(*state)
            counts += [live_tensors()] if i in (5, steps - 1) else []
        # Each of gloo's two threads holds the last buffer that it summed for a moment longer.
        assert counts[1] <= counts[0] + 2
        assert not any(t.requires_grad for t in torch.utils._pytree.tree_leaves(state))


@on(1)
def test_wrong_trees_are_refused(mesh):
    apply, params, frozen, buffers = fshard.from_module(Adapted())
    x = torch.ones(5)
    for weights, words in [
        (params, ["lack bases.0.weight", r"params \| frozen"]),
        (params | frozen | {"typo": x}, ["typo"]),
        (params | frozen | {"ups.0": x}, ['"ups.0"', r"\(5, 2\)"]),
        (fshard.shard(params | frozen, mesh), ["Sharded", "fshard.fsdp"]),
    ]:
        with refused(*words):
            apply(weights, buffers, x)
