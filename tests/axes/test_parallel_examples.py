"""The examples with a second axis, in float64, against plain PyTorch in one process."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fshard

from support.examples import example
from support.oracle import MODES, autograd, close, dot
from support.pool import long, on, on_both, slow_except


def transformer(w, tokens):
    x = w["words"][tokens[:, :-1]]
    normed = F.rms_norm(x, x.shape[-1:], w["attention_norm"])
    for (q, k, v), out in zip(w["qkv"], w["out"], strict=True):
        with sdpa_kernel(SDPBackend.MATH):
            head = F.scaled_dot_product_attention(
                *(normed @ p.T for p in (q, k, v)), is_causal=True
            )
        x = x + head @ out
    x = x + F.gelu(F.rms_norm(x, x.shape[-1:], w["mlp_norm"]) @ w["up"].T) @ w["down"]
    return F.cross_entropy((x @ w["words"].T).flatten(0, 1), tokens[:, 1:].flatten())


def experts(w, xs):
    total = 0
    for x in xs:
        gate, expert = (x @ w["router"]).softmax(-1).max(-1)
        y = gate * F.gelu(x @ w["up"][expert]) @ w["down"][expert]
        total = total + (y - x.sin()).square().sum()
    return total / len(xs)


def attention(w, x):
    q, k, v = (x @ w["qkv"]).chunk(3, -1)
    with sdpa_kernel(SDPBackend.MATH):
        return F.mse_loss(F.scaled_dot_product_attention(q, k, v, is_causal=True) @ w["out"], x)


def stages(w, x):
    y = x
    for up, down in zip(w["up"], w["down"], strict=True):
        y = y + torch.tanh(y @ up) @ down
    return F.mse_loss(y, x.sin())


ORACLES = {
    "tensor_parallel": transformer,
    "expert_parallel": experts,
    "ring_attention": attention,
    "pipeline": stages,
}


def set_up(name, mesh, axes=None):
    module = example(name)
    torch.set_default_dtype(torch.float64)
    return module, fshard.make_mesh(axes or module.AXES, device=mesh.device.type)


def check_gradients(name, mesh, axes=None, edit=lambda weights: None):
    module, mesh = set_up(name, mesh, axes)
    weights, data = module.problem()
    edit(weights)
    params = fshard.shard(weights, mesh, rule=getattr(module, "rule", None))
    expected = autograd(lambda w: ORACLES[name](w, data), weights)
    arguments = params, module.own_batch(data, mesh), mesh
    for mode in MODES:
        step = mode(fshard.value_and_grad(module.loss))
        close(step(*arguments), expected)
    return step.plan(*arguments)


@pytest.mark.parametrize("name", slow_except(ORACLES, "pipeline", "tensor_parallel"))
@on_both("2x2")
def test_an_example_has_one_processs_loss_and_gradients(mesh, name):
    check_gradients(name, mesh)


@pytest.mark.slow
@on("2x2")
def test_a_rank_may_be_sent_no_tokens(mesh):
    check_gradients("expert_parallel", mesh, edit=lambda weights: weights["router"].zero_())


@pytest.mark.slow
@pytest.mark.parametrize("name", [long(x) if i % 2 else x for i, x in enumerate(ORACLES)])
@on("2x2", long("sim 2x2"))
def test_second_derivatives_through_an_example(mesh, name):
    module, mesh = set_up(name, mesh)
    weights, tokens = module.problem()
    vector = {key: torch.randn_like(x) for key, x in weights.items()}
    gradient = torch.func.grad(lambda w: ORACLES[name](w, tokens))
    expected = torch.func.grad(lambda w: dot(gradient(w), vector))(weights)

    def reverse(p, v, batch):
        return fshard.grad(lambda p: fshard.tree.vdot(fshard.grad(module.loss)(p, batch, mesh), v))(
            p
        )

    def forward(p, v, batch):
        return torch.func.jvp(lambda p: torch.func.grad(module.loss)(p, batch, mesh), (p,), (v,))[1]

    params, v = (
        fshard.shard(x, mesh, rule=getattr(module, "rule", None)) for x in (weights, vector)
    )
    for mode in MODES:
        # torch.func cannot serve ranks that use different collectives' results, as in the ring, and
        # torch cannot record forward mode on sizes that depend on data.
        for product in (
            (reverse, forward) if name in ("tensor_parallel", "pipeline") else (reverse,)
        ):
            close(mode(product)(params, v, module.own_batch(tokens, mesh)), expected)


@pytest.mark.slow
@on_both("2x2")
def test_the_ring_hides_each_send_behind_a_block(mesh):
    plan = check_gradients("ring_attention", mesh, {"shard": 1, "cp": 4})
    flops = [step.flops for step in plan._steps]
    forward, backward = (
        [sum(flops[c.start : c.wait]) for c in plan.collectives if (c.kind, c.backward) == key]
        for key in (("ppermute", False), ("ppermute", True))
    )
    # Rank r attends to r + 1 blocks. Block i travels with send i, and its gradient during block i.
    block = 2 * (2 * 2 * 3 * 3 * 6)
    assert len(forward) == len(backward) == 3
    assert all(hidden >= block for hidden in forward[: mesh.rank + 1]), forward
    assert all(hidden >= 2 * block for hidden in backward[::-1][: mesh.rank + 1]), backward


@on_both("2x2")
def test_diloco_equals_two_models_trained_in_turn(mesh):
    module, mesh = set_up("diloco", mesh)
    weights, data = module.problem()
    islands = [{k: x.clone().requires_grad_() for k, x in weights.items()} for _ in range(2)]
    inners = [torch.optim.AdamW(island.values(), 0.02) for island in islands]
    outer = torch.optim.SGD(weights.values(), 0.7, momentum=0.9, nesterov=True)
    for _ in range(module.ROUNDS):
        for island, inner, x in zip(islands, inners, data.chunk(2), strict=True):
            for name, w in island.items():
                w.data.copy_(weights[name])
            for _ in range(module.INNER_STEPS):
                inner.zero_grad()
                module.loss(island, x).backward()
                inner.step()
        for name, w in weights.items():
            w.grad = w - (islands[0][name] + islands[1][name]).detach() / 2
        outer.step()
    for mode in MODES:
        close(module.train(mesh, mode)[0], weights, 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*map(long, ORACLES), "diloco"])
@on("2x2")
def test_an_example_learns(mesh, name):
    module = example(name)
    losses = module.main(fshard.make_mesh(module.AXES, device="cpu"))
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", [x if x == "tensor_parallel" else long(x) for x in ORACLES])
@on_both("2x2")
def test_an_example_is_right_under_other_schedules(mesh, name):
    module, mesh = set_up(name, mesh)
    weights, data = module.problem()
    params = fshard.shard(weights, mesh, rule=getattr(module, "rule", None))
    arguments = params, module.own_batch(data, mesh), mesh
    step, expected = (
        fshard.value_and_grad(module.loss),
        autograd(lambda w: ORACLES[name](w, data), weights),
    )
    roomy = 2 * fshard.pmax(fshard.jit(step).plan(*arguments).peak_bytes, mesh).item()
    for options in ({"bucket_bytes": 0}, {"bucket_bytes": 300, "prefetch": 3}, {"memory": roomy}):
        close(fshard.jit(step, schedule=fshard.Schedule(**options))(*arguments), expected)
    if mesh.device.type != "cpu":  # The simulator traces each region, and generates no code.
        close(fshard.jit(step, compile=True)(*arguments), expected)
    close(fshard.jit(fshard.value_and_grad(fshard.remat(module.loss)))(*arguments), expected)
    close(
        fshard.jit(step, dynamic=lambda path, x: [0] * (name != "pipeline"))(*arguments), expected
    )
