"""Programs that reach past plain operators: other compilers, branches, checks and debugging."""

import itertools
import logging
import types
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.profiler import record_function
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import fshard

from support.oracle import (
    autograd,
    batches,
    close,
    counted,
    eager,
    layer,
    lazy,
    mlp,
    mlp_loss,
    over,
    randn,
    refused,
)
from support.pool import on, on_both, slow


@pytest.mark.slow
@on_both(2)
def test_a_compiled_function_is_recorded_before_and_after_it_has_run(mesh):
    block = torch.compile(layer, backend="aot_eager")
    params, xs = mlp(), batches(mesh)

    def loss(p, x, block=block):
        return block(p["layers"][1], block(p["layers"][0], x)).sum() * p["gain"]

    expected = autograd(lambda p: over(loss, xs)(p, layer), params)
    for mode in (fshard.jit, eager, fshard.jit):
        gradient = mode(fshard.value_and_grad(fshard.fsdp(loss)))
        close(gradient(fshard.shard(params, mesh), xs[mesh.rank]), expected)


def branching(p, x, cond=None):
    first, second, third = p["layers"]
    x = layer(first, x)

    def on_true(x):  # It would give NaN, and an index out of range, in the other's place.
        return layer(second, x) * flag.log(), second["b"][(flag < 0).long()[None] * 99]

    def on_false(x):
        return F.dropout(layer(third, x), 0.5), x.new_ones(1)

    flag = x[0, 0]
    y, z = (cond or torch.cond)(flag > 0, on_true, on_false, (x,))
    return (y * z + torch.rand_like(y)).square().mean() * p["gain"]


@pytest.mark.parametrize("wrap", ["plain", slow("remat"), "accumulate"])
@on_both(2)
def test_cond_runs_one_branch_on_each_rank_and_call(mesh, wrap):
    def by_hand(pred, on_true, on_false, operands):
        taken.add(bool(pred))
        return (on_true if pred else on_false)(*operands)

    def seeded(p, x, cond=None):
        torch.manual_seed(0)
        return branching(p, x, cond)

    params, taken = mlp(), set()
    loss = fshard.fsdp(fshard.remat(seeded) if wrap == "remat" else seeded)
    gradient = fshard.accumulate(loss, 2) if wrap == "accumulate" else fshard.value_and_grad(loss)
    step, recordings = counted(gradient, schedule=fshard.Schedule(bucket_bytes=0))
    for seed in range(5):
        xs = [3 * x for x in batches(mesh, seed=seed)]
        pieces = torch.cat(xs).split(2 if wrap == "accumulate" else 4)
        expected = autograd(lambda p: over(seeded, pieces)(p, by_hand), params)
        close(step(fshard.shard(params, mesh), xs[mesh.rank]), expected)
    assert taken == {False, True} and len(recordings) == 1


def test_a_cond_that_cannot_be_planned_is_refused_and_leaves_no_trace():
    def cond(on_true, on_false=torch.cos):
        return lambda x: torch.cond(x.sum() > 0, on_true, on_false, (x,))

    def escaping(x):
        cond(lambda x: kept.append(x.sin()) or x.cos())(x)
        return kept.pop()

    x, kept = torch.ones(2), []
    for f, words in [
        (cond(cond(torch.sin)), "in another"),
        (cond(lambda x: x[:1].sin()), "same shapes"),
        (cond(lambda x: x + torch.randn(2)), "cannot skip"),
        (cond(lambda x: x.sin() if x[0] else x.cos()), "values in Python"),
        (escaping, "stores a tensor"),
    ]:
        with refused(words, "lazy=True"):
            fshard.jit(f)(x)
        assert not _get_current_dispatch_mode_stack() and not torch.compiler.is_compiling()
    close(cond(torch.sin)(x), x.sin())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_takes_a_block_mask_as_an_argument():
    def attend(q, slopes, mask):
        def alibi(score, b, h, i, j):
            return score + slopes[h] * (j - i)

        return flex_attention(q, q[:, :1].cos(), q[:, :1].sin(), alibi, mask, enable_gqa=True)

    def within(documents):
        return lambda b, h, i, j: (documents[i] == documents[j]) & (j <= i)

    q, slopes = randn(1, 2, 8, 16, seed=0).float(), torch.tensor([0.1, 0.5])
    step, recordings = counted(attend)
    for cut in (3, 5):
        mask = create_block_mask(within(torch.arange(8) < cut), 1, None, 8, 8, device="cpu")
        close(step(q, slopes, mask), attend(q, slopes, mask), 1e-5)
    assert len(recordings) == 1 or torch.__version__ < "2.13"


@on("sim 2")
def test_flex_attention_is_differentiated_on_a_gpu(mesh):
    def loss(w, x, dense=False):
        q = (x @ w)[None, None]
        if dense:
            return F.scaled_dot_product_attention(q, q, q, is_causal=True).sin().sum()
        mask = create_block_mask(lambda b, h, i, j: j <= i, 1, None, 4, 4, device=mesh.device)
        return torch.compile(flex_attention)(q, q, q, block_mask=mask).sin().sum()

    w, xs = randn(5, 16, seed=0) / 4, batches(mesh)
    with pytest.warns(fshard.FshardWarning, match="whole matrix"):
        found = fshard.jit(fshard.grad(fshard.fsdp(loss)))(fshard.shard(w, mesh), xs[mesh.rank])
    close(found, autograd(lambda w: over(loss, xs)(w, True), w)[1])


@on_both(1)
def test_distributions_and_one_hot_are_recorded_with_their_checks(mesh):
    labels = torch.tensor([2, 0], device=mesh.device)

    def loss(logits):
        # Any earlier torch.compile has turned the default off.
        policy = torch.distributions.Categorical(logits=logits, validate_args=True)
        picked = (logits * torch.nn.functional.one_hot(labels, 3)).sum(-1)
        return (policy.entropy() * picked - policy.log_prob(labels)).sum()

    logits, step = torch.randn(2, 3).to(mesh.device), fshard.jit(fshard.value_and_grad(loss))
    close(step(logits), autograd(loss, logits))
    with pytest.raises(ValueError, match=r"test_jit_programs.*distribution"):
        step(logits * torch.nan)
    if mesh.device.type == "cpu":
        with pytest.raises(RuntimeError, match="out of bounds"):
            fshard.jit(lambda x: torch.nn.functional.one_hot(x, 2))(labels)


@on_both(1)
def test_a_check_of_data_runs_on_every_call(mesh):
    def checked(x):
        torch._check_tensor_all_with(ValueError, x > 0, lambda: "not positive")
        return x.sum()

    x = torch.ones(3, device=mesh.device)
    for f in (checked, fshard.grad(fshard.remat(checked)), func.grad(checked)):
        step = fshard.jit(f)
        close(step(x), f(x))
        with pytest.raises(ValueError, match="not positive"):
            step(-x)


def assigning_data(x):
    y = x + 1
    y.data = x.sin()
    return y * 2


@on(2)
def test_odd_programs_have_their_eager_values(mesh):
    x, data = randn(2, 4, seed=1), randn(2, 7, 4, seed=0)
    p = fshard.shard(x[0], mesh)

    def accumulated(p):
        return fshard.accumulate(fshard.fsdp(lambda w, x: (w * x).sin().mean()), 2)(p, x)[1]

    def restrided(w):
        y = F.softplus(data @ w.T).transpose(1, 2)
        return (y * w.new_ones(2, 2, 7).cumsum(2)).contiguous().square().sum()

    def narrow(dtype, outside):
        def loss(w):
            return (w.double() * x).sum()

        cast = (
            fshard.cast(fshard.fsdp(loss), dtype)
            if outside
            else fshard.fsdp(fshard.cast(loss, dtype))
        )
        return fshard.accumulate(lambda p, _: cast(p), 2)

    floats = itertools.product((torch.float8_e4m3fn, torch.float8_e5m2), (False, True))
    for f, args, options in [
        (func.grad(lambda p: fshard.tree.vdot(func.jvp(accumulated, (p,), (p,))[1], p)), [p], {}),
        (
            lambda x: func.jvp(lambda x: func.jvp(lambda y: y / 2, (x,), (x,))[1], (x,), (x,)),
            [x],
            {},
        ),
        (lambda x: x.sum() / fshard.psum(x.shape[1], mesh), [x], {"dynamic": lambda *_: [1]}),
        (lambda z: z.imag * 1, [(x * 1j).conj()], {}),
        (fshard.grad(restrided), [x], {}),
        (assigning_data, [x], {}),
        (fshard.grad(lambda x: (x[:, 1:] * x[:, :-1]).sum()), [x], {"dynamic": lambda *_: [1]}),
        (lambda x: torch.view_as_complex(x[0, 1:3].clone()).abs(), [x], {}),
        (lambda z: z.conj().resolve_conj().view(x.dtype) * 1, [x * 1j], {}),
        *((narrow(*how), [p, x], {}) for how in floats),
    ]:
        close(fshard.jit(f, **options)(*args), fshard.gather(f(*args)))


class Foreign:
    """Stands for a library that hands a tensor's memory to its own kernels."""

    def __call__(self, x):
        if type(x) is not torch.Tensor:
            raise AttributeError(f"'{type(x).__name__}' object has no attribute 'quant_state'")
        return x


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.to_sparse().to_dense(),
        lambda x: x.tensor_split(x[:2].long()),
        lambda x: f"{x.sum().item():.0f}",
        lambda x: Foreign()(x),
        lambda x: torch.while_loop(lambda x: x[0] < 3, lambda x: (x + 1,), (x,)),
    ],
)
def test_what_cannot_be_recorded_gets_the_users_line_and_the_remedy(f):
    f(torch.arange(4.0))
    with refused(r"test_jit_programs\.py:\d+", "lazy=True"):
        fshard.jit(f)(torch.arange(4.0))


def test_jit_binds_a_method_and_leaves_other_functions_static():
    @dataclass
    class Scaler:
        factor: torch.Tensor
        double = fshard.jit(lambda x: 2 * x)

        @fshard.jit
        def scale(self, x):
            return self.factor * x

    scaler, x = Scaler(torch.tensor(3.0)), torch.ones(2)
    close([scaler.scale(x), scaler.double(x)], [3 * x, 2 * x])
    scaler.factor = torch.tensor(4.0)
    close(scaler.scale(x), 4 * x)
    assert scaler.scale.plan(x).collectives == ()


@on_both(2)
def test_debug_sees_real_values_once_for_each_call(mesh):
    params, xs, seen = mlp(), batches(mesh), []

    def loss(p, x):
        y = x + 1
        fshard.debug(
            lambda *values: seen.append(values), p["gain"], {"y": y, "rows": len(x)}, y.sum().item()
        )
        return mlp_loss(p, y.mul_(2))

    p, x = fshard.shard(params, mesh), xs[mesh.rank]
    for jit, f in itertools.product((eager, fshard.jit), (loss, fshard.remat(loss))):
        for gradient in (
            fshard.grad(fshard.fsdp(f)),
            func.grad(fshard.fsdp(f)),
            fshard.grad(lazy(f)),
        ):
            step = jit(gradient)
            for batch in (x, 2 * x):
                step(p, batch)
                close(
                    seen.pop(),
                    (params["gain"], {"y": batch + 1, "rows": 4}, (batch + 1).sum().item()),
                )
                assert not seen
    fshard.jit(fshard.accumulate(fshard.fsdp(loss), 2))(p, x)
    close(torch.cat([values[1]["y"] for values in seen]), x + 1)
    fshard.jit(lambda p: fshard.debug(seen.append, p))(fshard.to_host(p))
    close(seen.pop(), params)


@on_both(1)
def test_debug_gets_copies_that_it_may_keep_and_change(mesh):
    seen, x = [], torch.zeros(4, device=mesh.device)
    log = fshard.jit(lambda x: fshard.debug(seen.append, x))
    for _ in range(3):
        log(x)
        x += 1
    assert [y[0].item() for y in seen] == [0, 1, 2]
    assert fshard.jit(lambda x: fshard.debug(torch.Tensor.zero_, y := x + 1) or y.sum())(x) == 16
    fshard.jit(lambda x: fshard.debug(seen.append, x) or x - 1, donate=0)(x)
    assert seen[-1].tolist() == [3] * 4


def test_an_item_that_is_logged_is_refused_and_one_that_is_used_is_not():
    def step(x, log):
        norm = x.norm().item()
        log(norm)
        return x / norm, norm

    x, losses, meter = torch.ones(4), [], types.SimpleNamespace(total=0.0)
    for log in (
        print,
        lambda n: f"norm {n}",
        lambda n: logging.getLogger(__name__).error("norm %s", n),
        lambda n: losses.append(n),
        lambda n: setattr(meter, "total", meter.total + n / 2),
    ):
        with refused(r"test_jit_programs\.py:\d+", "symbol", r"fshard\.debug"):
            fshard.jit(lambda x: step(x, log))(x)
    close(fshard.jit(lambda x: step(x, abs))(x), (x / 2, 2.0))


def test_anomaly_detection_blames_only_a_step_that_is_at_fault():
    step, x = fshard.jit(fshard.grad(lambda w: (w.sqrt() * 0).sum())), torch.ones(2)
    step(x)
    with pytest.warns(fshard.FshardWarning, match="Anomaly"), torch.autograd.detect_anomaly():
        close(step(x), 0 * x)
        step.plan(x[:1])
        with pytest.raises(RuntimeError, match=r"SqrtBackward0.*nan"):
            step(0 * x)


def test_the_profiler_sees_the_ranges_of_a_planned_step():
    def f(x):
        with record_function("outer"):
            x = x.sin()
            with record_function("inner"):
                x = x.cos()
        return x.exp()

    step = fshard.jit(f)
    step(torch.ones(2))
    with torch.profiler.profile() as profile:
        step(torch.ones(2))
    parents = {e.name: e.cpu_parent and e.cpu_parent.name for e in profile.events()}
    expected = {"aten::sin": "outer", "aten::cos": "inner", "inner": "outer", "aten::exp": None}
    assert {name: parents[name] for name in expected} == expected


@on_both(1)
def test_code_whose_path_for_compilers_is_broken_is_recorded_on_its_other(mesh):
    def masked(x, mask=None):
        if mask is None and not torch.compiler.is_compiling():
            mask = torch.ones_like(x)
        return x * mask[:1]

    x = randn(3, seed=0)
    close(fshard.jit(masked)(x), x)
    with pytest.raises(TypeError, match="subscriptable"):
        fshard.jit(masked)(x, 2)
