"""What is computed from gathered weights alone is computed again, under `jit` and in lazy mode."""

import gc
import math
import weakref

import pytest
import torch

import fshard

from support import allocator, pool
from support.examples import example
from support.live import moves
from support.oracle import F64, autograd, batches, close, over, paths, planned, randn, refused
from support.pool import long, on, on_both, slow, slow_except

WIDTH = 96
MATRIX = WIDTH * WIDTH * 8
SCHEDULE = fshard.Schedule(bucket_bytes=2**12)


def parameters(depth):
    def layer(i):
        w = randn(WIDTH, WIDTH, seed=i) / WIDTH**0.5
        factors = {"a": randn(4, WIDTH, seed=i + 1) / 9, "b": randn(WIDTH, 4, seed=i + 2) / 9}
        return {"w": w, "s": randn(WIDTH, 1, seed=i + 3) / 900, **factors}

    return [layer(10 * i) for i in range(depth)]


def codes(depth):
    drawn = (randn(WIDTH, WIDTH, seed=i) * 40 for i in range(depth))
    return [q.clamp(-127, 127).to(torch.int8) for q in drawn]


def from_nibbles(p, q):
    half, shifts = q[:, : WIDTH // 2].view(torch.uint8), torch.arange(0, 8, 4, device=q.device)
    book = torch.linspace(-30, 30, 16, dtype=F64, device=q.device)
    return book[((half[..., None] >> shifts) & 15).long()].reshape(WIDTH, WIDTH) * p["s"]


def in_halves(p, q):
    w = q.to(F64)
    w[: WIDTH // 2].mul_(2)
    return w.div_(900)


@torch.library.custom_op("fshard_tests::decode", mutates_args=())
def decode_op(q: torch.Tensor) -> torch.Tensor:
    return q.to(F64) / 900


decode_op.register_fake(lambda q: torch.empty_like(q, dtype=F64))

AGAIN = {
    "scales": lambda p, q: q * p["s"],
    "in place": lambda p, q: q.to(F64).mul_(p["s"].detach()).add_(0.01),
    "through a view": in_halves,
    "codebook": from_nibbles,
    "operator": lambda p, q: decode_op(q),
    "mask": lambda p, q: p["w"] * (q > 0),
    "low rank": lambda p, q: p["w"] + p["b"] @ p["a"],
    "normalised": lambda p, q: p["w"] / p["w"].norm(dim=1, keepdim=True),
    "joined": lambda p, q: torch.cat([p["w"][1:], p["w"][:1]]).T.contiguous().tanh(),
    "widened": lambda p, q: p["w"].float().double(),
}


def written_later(p, q):
    w, factor = q.to(F64), torch.full((WIDTH,), 0.001, dtype=F64, device=q.device)
    early = w * factor
    factor.zero_()
    w.zero_()
    return early + p["w"] + w


def filled_in(p, q):
    w = p["w"] * 2
    row = w[3]
    w[1] = p["s"][:, 0]
    row.neg_()
    return w.unsqueeze_(0).squeeze_(0).t_()


def by_out(p, q):
    w = q.to(F64)
    torch.mul(q[:1], 0.001, out=w[:1])
    w.data = w.data.T / 900
    return w + p["w"]


def long_chain(p, q):
    w = p["w"]
    for _ in range(50):
        w = (w + 0.01 * p["w"]).tanh()
    return w


SAVED = {
    "draw": lambda p, q: p["w"] + torch.rand_like(p["w"]) / 9,
    "dropout": lambda p, q: torch.nn.functional.dropout(p["w"] * 2, 0.5),
    "inverse": lambda p, q: torch.linalg.inv(p["w"] / 3 + torch.eye(WIDTH, device=q.device)),
    "written later": written_later,
    "filled in": filled_in,
    "long chain": long_chain,
}


def network(decode, at_once=False):
    def loss(params, x, frozen):
        weights = map(decode, params, frozen)
        for w in list(weights) if at_once else weights:
            x = (x @ w.T).tanh()
        return x.square().mean() * params[0]["a"][0, 0]

    return loss


def jitted(loss):
    return fshard.jit(fshard.value_and_grad(fshard.fsdp(loss)), schedule=SCHEDULE)


def lazily(loss):
    return fshard.value_and_grad(fshard.fsdp(loss, lazy=SCHEDULE))


def check(mesh, loss, modes=(jitted, lazily)):
    params, frozen = parameters(2), codes(2)
    xs = [randn(1 + 2 * r, WIDTH, seed=r) for r in range(mesh.size)]

    def seeded(params, x, frozen):
        torch.manual_seed(0)
        return loss(params, x, frozen)

    expected = autograd(lambda p: over(seeded, xs)(p, frozen), params)
    p, q = fshard.shard((params, frozen), mesh)
    for mode in modes:
        torch.manual_seed(0)
        value, grads = mode(loss)(p, xs[mesh.rank], q)
        close((value, grads), expected, 1e-7)


@on_both(slow(2), long("sockets 3"))
def test_any_function_of_weights_has_the_gradient_of_one_process(mesh):
    for decode in (AGAIN | SAVED).values():
        check(mesh, network(decode, at_once=True))
    check(mesh, network(by_out), [lazily])
    for name in ("codebook", "in place", "through a view", "normalised"):
        check(mesh, fshard.remat(network(AGAIN[name])))


@pytest.mark.parametrize("name", slow_except(AGAIN, "scales"))
@on(2)
def test_a_rank_keeps_no_decoded_weight_for_backward(mesh, name):
    def peak(mode, depth):
        p, q = fshard.shard((parameters(depth), codes(depth)), mesh)
        step, x = mode(network(AGAIN[name], at_once=True)), batches(mesh, 1, WIDTH)[0]
        step(p, x, q)
        return allocator.peak(step, p, x, q)[1]

    for mode in (jitted, lazily):
        # A layer adds half a weight, half its gradient and half its codes.
        assert peak(mode, 7) - peak(mode, 4) < 3 * 1.5 * MATRIX, mode


@on(2)
def test_the_example_gathers_bytes_and_keeps_no_more_than_those(mesh):
    int8 = example("int8_weights")
    frozen = [int8.encode(randn(WIDTH, WIDTH, seed=i)) for i in range(6)]
    whole, xs = randn(WIDTH, WIDTH, seed=9), batches(mesh, 2, WIDTH)
    first, shards = fshard.shard((whole, frozen), mesh)
    expected = autograd(over(lambda w, x: int8.loss(w, frozen, x), xs), whole)
    for mode in (jitted, lazily):
        with moves() as seen:
            close(mode(int8.loss)(first, shards, xs[mesh.rank]), expected)
        gathers = [comm for comm, _ in seen if comm.kind == "all_gather"]
        assert {c.dtype for c in gathers if "codes" in c.layouts[0].path} == {torch.int8}
    keeping = fshard.Schedule(keep_bytes=math.inf, bucket_bytes=0)
    step = fshard.jit(fshard.grad(fshard.fsdp(int8.loss)), schedule=keeping)
    assert step.plan(first, shards, xs[0]).peak_bytes < 6 * MATRIX


@pytest.mark.parametrize(
    "make",
    [
        lambda w: w.mean(0) * 2,
        lambda w: torch.rand_like(w)[0],
        lambda w: torch.linalg.inv(w)[0],
        lambda w: (w @ w)[0],
    ],
)
def test_a_reduction_a_draw_or_a_costly_result_is_saved(make):
    def loss(x, frozen):
        for w in frozen.values():
            x = (x * make(w)).sin()
        return x.sum()

    frozen = planned({name: torch.ones(256, 256) for name in "abc"})
    plan = fshard.jit(fshard.grad(fshard.fsdp(loss))).plan(torch.ones(2, 256), frozen)
    assert paths(plan, "all_gather") == ["a", "b", "c"]


def test_ranks_gather_alike_whatever_their_batches():
    def loss(p, x):
        rows, length = x.shape[:2]
        first = torch.nn.functional.linear(
            p["latents"].detach().expand(rows, -1, -1), p["wide"], p["bias"]
        )
        x = x * (p["positions"][:length] * 2) + p["positions"][:length].mean(0)
        x = x * p["table"][torch.arange(length)] * first.sin().sum(1, keepdim=True)
        return torch.nn.functional.linear(x.sin(), p["codes"] * p["scales"], p["last"]).sin().sum()

    shapes = {"latents": (1, 3, 200), "wide": (8, 200), "bias": (8,), "positions": (9, 8)}
    shapes |= {"table": (9, 8), "codes": (8, 8), "scales": (8,), "last": (8,)}
    p = planned({name: torch.ones(shape) for name, shape in shapes.items()})
    step = fshard.jit(fshard.grad(fshard.fsdp(loss)), schedule=fshard.Schedule(bucket_bytes=0))
    xs = torch.ones(1, 1, 8), torch.ones(1, 9, 8), torch.ones(4, 3, 8).transpose(0, 1)
    orders = [paths(step.plan(p, x), "all_gather") for x in xs]
    assert orders[0] == orders[1] == orders[2]


@on(2)
def test_a_stack_of_experts_is_decoded_once_in_each_pass(mesh):
    def loss(x, frozen):
        up, down = map(decode_op, frozen)
        return sum(((x @ up[e]).tanh() @ down[e]).square().mean() for e in range(6))

    frozen = [torch.stack(codes(6)), -torch.stack(codes(6))]
    x, shards = batches(mesh, 2, WIDTH)[0], fshard.shard(frozen, mesh, rule=lambda *_: {"shard": 1})
    expected = autograd(lambda x: loss(x, frozen), x)
    for mode in (jitted, lazily):
        step = mode(loss)
        step(x, shards)
        with torch.profiler.profile() as profiler:
            close(step(x, shards), expected)
        real = [e for e in profiler.events() if e.name == "aten::div" and e.cpu_parent]
        assert 2 <= sum("decode" in e.cpu_parent.name for e in real) <= 4, mode


@on(2)
def test_what_leaves_a_lazy_call_is_real_or_is_refused(mesh):
    p, kept = fshard.shard(parameters(1)[0], mesh), {}

    def f(p):
        kept.update(small=p["s"].exp(), cloned=(p["w"] * 2).clone(), lazy=p["w"] * 2)
        return p["w"].tanh()

    whole, result = parameters(1)[0], fshard.fsdp(f, lazy=True)(p)
    close(
        (result, kept["small"], kept["cloned"]),
        (whole["w"].tanh(), whole["s"].exp(), whole["w"] * 2),
    )
    with refused('"w"', "has ended", "clone it"):
        kept["lazy"].sum()


@on(2)
def test_a_lazy_call_that_gets_no_backward_is_freed(mesh):
    calls = []

    def f(w):
        calls.append(weakref.ref(w.call))
        return (w.tanh() * 2).sum()

    w = fshard.shard(randn(WIDTH, WIDTH, seed=0), mesh)
    w.local_tensor.requires_grad_()
    for _ in range(3):
        fshard.fsdp(f, lazy=True)(w)
    gc.collect()
    assert calls[0]() is None


@on(2)
def test_a_module_may_not_write_to_a_computed_weight(mesh):
    class Writes(torch.nn.Linear):
        def forward(self, x):
            self.weight.mul_(2)

    apply, params, _, _ = fshard.from_module(Writes(WIDTH, WIDTH, device=pool.DEVICE))
    f = fshard.fsdp(fshard.cast(lambda p: apply(p, {}, None), F64), lazy=True)
    with refused("wrote in place", '"weight"'):
        f(fshard.shard(params, mesh))
