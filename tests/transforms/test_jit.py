"""What `jit` records, what its key holds, and the Purity law."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fshard
from fshard import optim
from fshard.transforms.jit import MOST_PLANS
from fshard.utils import dispatch

from support.oracle import (
    MODES,
    autograd,
    batches,
    close,
    counted,
    lazy,
    mlp,
    mlp_loss,
    over,
    randn,
    refused,
)
from support.pool import WORLDS, long, on_both, slow


def follows_eager(f, *calls, **options):
    jitted, recordings = counted(f, **options)
    for seed, args in enumerate(calls * 2):
        results = []
        for g in (f, jitted):
            torch.manual_seed(seed)
            results.append((g(*args), torch.rand(())))
        torch.testing.assert_close(results[1], results[0], rtol=1e-12, atol=1e-12, equal_nan=True)
    return len(recordings)


@dataclasses.dataclass
class Settings:
    scale: float


@pytest.mark.filterwarnings("ignore:jit keeps recording")
def test_the_key_holds_everything_that_the_function_can_see():
    x = randn(3, 3, seed=0)
    assert follows_eager(lambda x, k: x.long() * k, (x, 1), (x, 1.0), (x, True), (x, 2)) == 4
    assert follows_eager(lambda x, k: 1 / (x * k), (x, 0.0), (x, -0.0), (x, float("nan"))) == 3
    assert follows_eager(torch.flatten, (x,), (x.t(),), (x[:2],), (x.float(),), (x + 1,)) == 4
    joined = ({"a": x, "b": -x},), ({"b": -x, "a": x},), ({"a": x},)
    assert follows_eager(lambda d: torch.cat(list(d.values())), *joined) == 3
    masks = (x, np.array([1, 0, 1])), (x, np.array([0, 0, 1]))
    assert follows_eager(lambda x, m: x * torch.as_tensor(m), *masks) == 2
    settings, f = Settings(2.0), fshard.jit(lambda x, s: x * s.scale)
    close(f(x, settings), 2 * x)
    settings.scale = 3.0
    close(f(x, settings), 3 * x)

    g, y = fshard.jit(lambda x: (x @ x, torch.is_grad_enabled())), x.float()
    assert (g(y)[0].dtype, g(y)[1]) == (torch.float32, True)
    with torch.autocast("cpu", torch.bfloat16):
        assert g(y)[0].dtype == torch.bfloat16
    with torch.no_grad():
        assert not g(y)[1]

    def exact(x):
        with torch.autocast("cpu", enabled=False):
            return x @ x

    with torch.autocast("cpu", torch.bfloat16):
        close(fshard.jit(exact)(y), exact(y), 0)


def test_an_argument_whose_changes_cannot_be_seen_is_refused():
    for opaque in (type("Options", (), {})(), torch.nn.Linear(1, 1), {1, 2}):
        with refused('"1.options"', type(opaque).__name__, "close over"):
            fshard.jit(lambda x, rest: x)(torch.ones(1), {"options": opaque})


def test_closures_see_writes_and_rebinding():
    table, calls = torch.ones(2), torch.zeros(())

    def f(x):
        calls.add_(1)
        return x + table

    jitted, first = fshard.jit(f), table
    jitted.plan(torch.zeros(2))
    assert calls == 0
    first.fill_(5)
    assert jitted(torch.zeros(2)).tolist() == [5, 5]
    table = torch.zeros(2)
    assert jitted(torch.zeros(2)).tolist() == [0, 0]
    assert calls == 2


def test_a_closed_over_module_and_list_of_values_are_not_frozen():
    drop, scales, x = torch.nn.Dropout(1.0), torch.ones(2), torch.ones(1)
    f = fshard.jit(lambda x: drop(x) + scales.tolist()[1])
    assert f(x) == 1
    drop.eval(), scales.mul_(3)
    assert f(x) == 4


def test_assigning_data_is_followed_except_on_an_argument():
    def f(x):
        y = x * 1
        y.data = x * 5
        return y + 1

    def g(x):
        x.data = x * 5
        return x + 1

    assert fshard.jit(f)(torch.ones(1)) == 6
    with refused("test_jit.py", "`.data`"):
        fshard.jit(g)(torch.ones(1))


@on_both(1, long(2))
def test_compile_works_with_every_transform_and_dynamic_sizes(mesh, tmp_path):
    def loss(p, x):
        return mlp_loss(p, torch.dropout(x, 0.2, True))

    f = fshard.offload(fshard.fsdp(fshard.cast(fshard.remat(loss), torch.float32)))
    gradient, p = fshard.accumulate(f, 2), fshard.to_disk(fshard.shard(mlp(2), mesh), tmp_path)
    compiled = fshard.jit(gradient, compile=True, dynamic=lambda path, x: [0])
    for rows in (4, 8):
        x, results = batches(mesh, rows)[mesh.rank], []
        for g in (gradient, compiled):
            torch.manual_seed(mesh.rank)
            results.append(fshard.gather(g(p, x)))
        close(*results, 1e-6)


def test_a_tensor_passed_twice_is_recorded_as_two():
    x, y = randn(2, seed=0), randn(2, seed=1)
    assert follows_eager(lambda a, b: a - 2 * b, (x, x), (x, y)) == 1


def test_writes_and_views_keep_their_order():
    def f(x):
        y = x.clone()
        before, row = y.clone(), y[0]
        y.mul_(2)
        row.add_(torch.tensor([1.0, 2.0, 3.0]).mul_(2))
        y.t_()
        y[1:, 0] = 7
        out = torch.empty(0, dtype=x.dtype)
        torch.add(y, 1, out=out)
        return before, row, y, out, x.as_strided((2,), (2,), x.storage_offset() + 1)

    big = randn(9, 3, seed=0)
    assert follows_eager(f, (big[:3],), (big[3:6],)) == 1

    def through_a_view(x):
        y = x * 1
        y[1:].mul_(x[:2].sin())
        return y.square().sum()

    follows_eager(fshard.grad(through_a_view), (big[3:6],))


def test_zero_tangents_can_be_replayed():
    w, v, x = (randn(3, 3, seed=i) for i in range(3))
    gradient = torch.func.grad(lambda w: torch.nn.functional.mse_loss((x @ w).tanh(), x))
    product = fshard.jit(lambda w, v: torch.func.jvp(gradient, (w,), (v,))[1])
    close(product(w, v), torch.func.vjp(gradient, w)[1](v)[0])


def test_results_are_never_shared_between_calls():
    f = fshard.jit(lambda x: (torch.tensor([1.0]), x.clone()))
    x = torch.zeros(1)
    for result in f(x):
        result.add_(1)
    assert [y.item() for y in (x, *f(x))] == [0, 1, 0]


def test_sizes_that_depend_on_data_are_followed():
    def loss(w, x, mask):
        picked = (x * w)[mask]
        return picked.square().mean() + picked.sum() / picked.shape[0] * x.max().item()

    w, x = randn(6, seed=0), randn(6, seed=1)
    assert follows_eager(fshard.value_and_grad(loss), (w, x, x > 0), (w, x, x > -9)) == 1
    assert follows_eager(lambda x: (x.argmax().item(), (x.sum() > 0).item()), (w,), (-w,)) == 1


def test_an_assumption_about_such_sizes_is_checked():
    f, x = fshard.jit(lambda x, a, b: x[a] + x[b]), torch.arange(3.0)
    assert f(x, x > 0, x < 2).tolist() == [1, 3]
    # With one element against three, torch would broadcast, and only our guard can object.
    with refused("The recording assumed", "sizes that depend on data"):
        f(x, x > 1, x < 5)


@pytest.mark.parametrize("reentrant", [False, True])
@on_both(2)
def test_torch_checkpoint_with_dropout_and_old_style_functions(mesh, reentrant):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 3 * x

        @staticmethod
        def backward(ctx, g):
            return 3 * g

    def loss(wrap, params, x):
        x = x * params["gain"]
        for p in params["layers"]:
            x = wrap(lambda x, p=p: Triple.apply(torch.dropout(x @ p["w"], 0.4, True).tanh()), x)
        return x.square().mean()

    params, xs = mlp(), batches(mesh)
    plain = over(lambda p, r: (torch.manual_seed(r), loss(lambda f, x: f(x), p, xs[r]))[1], [0, 1])
    expected = autograd(plain, params)
    ours = functools.partial(loss, functools.partial(checkpoint, use_reentrant=reentrant))
    for mode in MODES:
        torch.manual_seed(mesh.rank)
        gradient = mode(fshard.value_and_grad(fshard.fsdp(ours)))
        close(gradient(fshard.shard(params, mesh), xs[mesh.rank]), expected)


def test_draws_are_those_without_jit():
    def f(x):
        torch.rand(3)
        with torch.random.fork_rng():
            torch.manual_seed(5)
            fixed = torch.rand(2)
        return torch.dropout(x, 0.5, True), fixed, torch.randperm(9)

    assert follows_eager(f, (torch.ones(50),)) == 1


def test_draws_that_would_be_frozen_are_refused():
    ours, theirs, x = random.Random(0), np.random.default_rng(0), torch.ones(1)
    draws = [random.random, np.random.rand, ours.random, lambda: theirs.random()]
    for draw in (
        *draws,
        lambda: np.random.default_rng().random(),
        lambda: random.Random().random(),
    ):
        with refused("repeat that draw"):
            fshard.jit(lambda x, draw=draw: x * draw())(x)
    assert follows_eager(lambda x: x * random.Random(3).random(), (x,)) == 1
    with refused("test_jit.py", "torch.Generator"):
        fshard.jit(lambda x: x * torch.rand(1, generator=torch.Generator().manual_seed(0)))(x)
    with refused("test_jit.py", "torch.get_rng_state"):
        fshard.jit(lambda x: torch.default_generator.manual_seed(0) and torch.rand(1))(x)


@pytest.mark.parametrize(
    "peek",
    [lambda x: bool(x.sum() > 0), lambda x: float(x[0]), lambda x: x.numpy(), lambda x: x.equal(x)],
)
def test_reading_data_names_the_line_and_the_ways_out(peek):
    with refused(r"test_jit.py:\d+: `.*lambda x", "torch.where", "without jit"):
        fshard.jit(lambda x: x if peek(x) else -x)(torch.ones(1))


def test_a_failure_while_running_names_the_recorded_line():
    with pytest.raises(IndexError) as caught:
        fshard.jit(lambda x, i: x[i])(torch.ones(2), torch.tensor([5]))
    assert "test_jit.py" in caught.value.__notes__[0]


def test_backward_into_a_closure_is_refused():
    w = torch.ones(2, requires_grad=True)
    with refused("closes over", "fshard.grad"):
        fshard.jit(lambda x: (w * x).sum().backward())(torch.ones(2))
    assert w.grad is None


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.cpu().numpy() ** 3).to(x.device)


cube.register_fake(lambda x: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, g: 3 * g * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("tests::shapeless", mutates_args=())
def shapeless(x: torch.Tensor) -> torch.Tensor:
    return x + 1


@on_both(2)
def test_custom_ops(mesh):
    w = randn(5, seed=0)
    for mode in MODES:
        close(
            mode(fshard.grad(fshard.fsdp(lambda w: cube(w).sum())))(fshard.shard(w, mesh)), 3 * w**2
        )
    with refused("register_fake"):
        fshard.jit(lambda x: shapeless(x))(w)


def lengths(path, x):
    return [0]


@on_both(2, slow("sockets 3"))
def test_one_plan_serves_every_length_and_ranks_may_differ(mesh):
    params = mlp()
    p = fshard.shard(params, mesh)
    gradient = fshard.value_and_grad(fshard.fsdp(mlp_loss))
    symbolic, recordings = counted(gradient, dynamic=lengths)
    fixed = fshard.jit(gradient)
    with pytest.warns(match='leaf "1" of the arguments keeps changing') as seen:
        for step in range(6):
            xs = [randn(2 + (step + 2 * r) % 7, 5, seed=step + r) for r in range(mesh.size)]
            expected = autograd(over(mlp_loss, xs), params)
            close([f(p, xs[mesh.rank]) for f in (symbolic, fixed)], [expected] * 2)
    assert len(recordings) == len(seen) == 1
    xs = [randn(1 + r, 5, seed=r) for r in range(mesh.size)]
    close(symbolic(p, xs[mesh.rank]), autograd(over(mlp_loss, xs), params))


def test_guards_on_symbolic_sizes_are_checked():
    def windowed(x):
        return (x[-4:] if len(x.shape) and x.shape[0] > 4 else x).sum() / x.shape[0] ** 0.5

    calls = [(randn(n, seed=n),) for n in (3, 4, 6, 9, 2)]
    assert follows_eager(windowed, *calls, dynamic=lengths) == 2
    pairs = [(randn(a, seed=0), randn(b, seed=1)) for a, b in ((3, 3), (4, 6))]
    assert follows_eager(torch.outer, *pairs, dynamic=lengths) == 1
    with pytest.warns(match="fixes its dynamic size"):
        assert follows_eager(lambda x: sum(x.unbind()), *calls, dynamic=lengths) == 5
    with refused('"0"', "dims that it has"):
        fshard.jit(torch.sum, dynamic=lambda path, x: [1])(torch.ones(3))


def test_the_cache_of_plans_is_bounded():
    f, recordings = counted(lambda x, k: x * k)
    with warnings.catch_warnings(action="ignore"):
        first = weakref.ref(f.plan(torch.ones(1), 0))
        for k in range(1, MOST_PLANS + 1):
            f(torch.ones(1), k), f(torch.ones(1), 1)
    gc.collect()
    assert first() is None and len(recordings) == MOST_PLANS + 1


def stepper(optimizer):
    def step(params, moments, x):
        return optimizer.step(params, fshard.grad(fshard.fsdp(mlp_loss))(params, x), moments)

    return step


def addresses(tree):
    return [x.data_ptr() for x in torch.utils._pytree.tree_leaves(tree) if x.numel()]


@on_both(*WORLDS)
def test_arguments_change_only_if_donated_and_then_in_place(mesh):
    x = batches(mesh)[mesh.rank]
    for optimizer in (optim.adamw(0.1), optim.sgd(0.1, momentum=0.9)):
        p = fshard.shard(mlp(), mesh)
        moments, step = optimizer.init(p), stepper(optimizer)
        before, expected = fshard.gather((p, moments)), fshard.gather(step(p, moments, x))
        close(fshard.jit(step)(p, moments, x), expected)
        close((p, optimizer.init(p)), before, 0)
        close(moments, fshard.gather(optimizer.init(p)), 0)
        places, donating = addresses((p, moments)), fshard.jit(step, donate=(0, 1))
        results = donating(p, moments, x)
        close(results, expected)
        assert sorted(addresses(results)) == sorted(places)
        for use in (fshard.gather, lambda p: p["gain"].local, lambda p: donating(p, moments, x)):
            with refused('gain"', "donated"):
                use(p)
        donating(*results, x)


@on_both(2)
def test_donation_never_overwrites_what_is_still_needed(mesh):
    a, b = randn(4, seed=0), randn(4, seed=1)

    def f(p, q):
        whole = fshard.gather(p)
        new = fshard.tree.map(lambda x, y: x.clone().add_(y), p, q)
        return new, fshard.tree.map(torch.sub, p, q), q, whole * fshard.gather(new)

    close(fshard.jit(f, donate=(0, 1))(*fshard.shard((a, b), mesh)), (a + b, a - b, b, a * (a + b)))

    def written(p):
        whole = fshard.gather(p)
        p.local.mul_(2)
        return whole + 1, fshard.gather(p).add_(1)

    close(fshard.jit(written, donate=0)(fshard.shard(a, mesh)), (a + 1, 2 * a + 1))


@on_both(1)
def test_a_donated_argument_is_intact_or_refused_wherever_the_call_is_interrupted(mesh):
    def strike(op, args, kwargs):
        if next(counter) == target:
            raise KeyboardInterrupt
        return op(*args, **kwargs)

    step, outcomes = fshard.jit(lambda p: fshard.tree.map(lambda w: w + 1, p), donate=0), set()
    step(fshard.shard([torch.zeros(4), torch.zeros(4)], mesh))
    for target in itertools.count():  # noqa: B007
        params, counter = fshard.shard([torch.zeros(4), torch.zeros(4)], mesh), itertools.count()
        with contextlib.suppress(KeyboardInterrupt), dispatch.intercept(strike):
            step(params)
            break
        try:
            outcomes.add(sum(fshard.gather(params)).sum().item())
        except fshard.FshardError as error:
            outcomes.add("donated" if "donated" in str(error) else error)
    assert outcomes - {0} == {"donated"}


def test_a_donated_parameter_cannot_be_read():
    step = fshard.jit(lambda w: w + 1, donate=0)
    for learned in False, True:
        layer = torch.nn.Linear(1, 1, bias=False).requires_grad_(learned)
        with torch.no_grad():
            expected = layer.weight + 1
            close(step(layer.weight), expected)
            step(torch.ones(1, 1))
        for use in (lambda: layer(torch.ones(1)), layer.weight.clone, lambda: step(layer.weight)):
            with refused("donated"):
                use()


@on_both(2)
def test_a_graph_that_grad_did_not_keep_is_missed_where_it_is_used(mesh):
    decay, x = torch.tensor(0.5, device=mesh.device, requires_grad=True), randn(2, seed=0)
    w = fshard.shard(torch.ones_like(x), mesh)

    def loss(w, x):
        return (decay * w.square() * x.mean()).sum()

    def own_leaf(w, x):
        return (w * x.detach().requires_grad_()).sum()

    def gradients(f):
        plain = fshard.fsdp(f)
        return *map(fshard.value_and_grad, (plain, lazy(f))), fshard.accumulate(plain, 2)

    for mode in MODES:
        for f in map(mode, gradients(loss)):
            value, grads = f(w, x)
            close(grads, x.mean().expand(2))
            for result in value, grads.local.sum():
                with refused("not kept", "torch.func.grad"):
                    torch.autograd.grad(result + decay, decay)
            with torch.no_grad():
                assert not f(w, x)[0].requires_grad
        assert not any(mode(f)(w, x)[0].requires_grad for f in gradients(own_leaf))


def test_donating_shared_memory_and_writing_to_arguments_are_refused():
    x = torch.ones(4)
    f = fshard.jit(lambda a, b: a + b.sum(), donate=0)
    for other in (x, x[2:]):
        with refused('"0"', '"1"', "shared"):
            f(x, other)
    with refused('"0"', "closed-over"):
        fshard.jit(lambda a: a + x, donate=0)(x)
    with refused(r"test_jit.py:\d+", '"0.count"', "donate"):
        fshard.jit(lambda state: state["count"][1:].add_(1))({"count": x})
    with refused("donate is"):
        fshard.jit(torch.neg, donate=1)(x)
    assert x.tolist() == [1] * 4


@on_both(2)
def test_writing_to_a_gathered_weight_is_refused(mesh):
    p = fshard.shard(mlp(), mesh)
    for write in (lambda w: w["layers"][1]["w"][0].zero_(), lambda w: w["gain"].mul_(2)):
        for mode in MODES:
            for context in (torch.no_grad, torch.inference_mode):
                with context(), refused('w"|gain"', "in place"):
                    mode(fshard.fsdp(write))(p)
            with refused('w"|gain"', "in place"):
                mode(fshard.grad(fshard.fsdp(lambda w, f=write: f(w).sum())))(p)
    close(p, mlp(), 0)


@on_both(2)
def test_a_tensor_made_in_inference_mode_can_be_donated_and_written(mesh):
    for mode in MODES:
        with torch.inference_mode():
            x, cache = (torch.zeros(4, device=mesh.device) for _ in range(2))

            def decode(x, cache):
                cache[1:3] += x[:2]
                return x + 1, cache

            step = mode(decode, donate=(0, 1))
            for _ in range(4):
                x, cache = step(x, cache)
            assert x.tolist() == [4] * 4 and cache.tolist() == [0, 6, 6, 0]


@on_both(2)
def test_a_first_call_in_inference_mode_leaves_training_and_an_average_intact(mesh):
    xs = batches(mesh)
    x, sgd = xs[mesh.rank], optim.sgd(0.5)
    for mode in MODES:
        evaluate, step = mode(fshard.fsdp(mlp_loss)), mode(stepper(sgd), donate=(0, 1))
        blend = mode(lambda a, b: fshard.tree.map(lambda a, b: a.lerp(b, 0.3), a, b), donate=0)
        params, mean = mlp(), mlp()
        with torch.inference_mode():
            p, average = fshard.shard(params, mesh), fshard.shard(mean, mesh)
            evaluate(p, x)
        moments = sgd.init(p)
        for _ in range(3):
            p, moments = step(p, moments, x)
            average = blend(average, p)
            grads = autograd(over(mlp_loss, xs), params)[1]
            params = torch.utils._pytree.tree_map(lambda w, g: w - 0.5 * g, params, grads)
            mean = torch.utils._pytree.tree_map(lambda a, b: a.lerp(b, 0.3), mean, params)
            with torch.inference_mode():
                close(
                    [evaluate(w, x) for w in (p, average)], [mlp_loss(w, x) for w in (params, mean)]
                )
