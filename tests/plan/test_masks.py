"""Masks as people write them: the result is eager mode's, and the mask is never built."""

import contextlib
import functools
import math
import random
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fshard
from fshard.plan.attention import kernels, layout, operators, ranges

from support import allocator
from support.attention_calls import AttentionCalls, squares
from support.oracle import F64, autograd, close, planned, randn
from support.pool import on, on_both, slow


class Tokens(NamedTuple):
    """What masks are made from. Each has the dims (rows, length)."""

    documents: torch.Tensor
    positions: torch.Tensor
    real: torch.Tensor

    @property
    def n(self):
        return self.real.shape[1]

    @property
    def j(self):
        return torch.arange(self.n, device=self.real.device)

    @property
    def i(self):
        return self.j[:, None]

    def ones(self, dtype=torch.bool):
        return torch.ones(self.n, self.n, dtype=dtype, device=self.real.device)


def tokens(lengths, real, device="cpu", names=(7, 2, 9, 0, 5, 3, 8, 1)):
    """Rows of documents of these `lengths`, with ids in no order, and a span of `real` ones."""
    documents = [[names[d % 8] for d, n in enumerate(row) for _ in range(n)] for row in lengths]
    positions = [[p for n in row for p in range(n)] for row in lengths]
    kept = [[int(a <= p < b) for p in range(len(positions[0]))] for a, b in real]
    return Tokens(*(torch.tensor(x, device=device) for x in (documents, positions, kept)))


def pairs(x):
    return x[:, None, :, None], x[:, None, None, :]


def same(t):
    return torch.eq(*pairs(t.documents))


def additive(mask, low=-math.inf):
    return torch.zeros_like(mask, dtype=F64).masked_fill(~mask, low)


def filled_in_place(t):
    mask = torch.full((t.n, t.n), torch.finfo(F64).min, dtype=F64, device=t.real.device)
    mask.masked_fill_(t.j < (t.j + 1).view(t.n, 1), 0)
    return mask[None, None].expand(len(t.real), 1, -1, -1)[:, :, :, : t.n]


def inverted(x):
    return (1.0 - x.to(F64)) * torch.finfo(F64).min


RANGES = {
    "tril": lambda t: t.ones().tril(),
    "tril of floats": lambda t: torch.tril(t.ones(F64)).view(1, 1, t.n, t.n) != 0,
    "not triu": lambda t: t.ones().triu_(1).logical_not(),
    "transposed": lambda t: t.ones().triu().T.repeat(len(t.real), 1, 1).unsqueeze(1),
    "cut from a larger one": lambda t: t.real.new_ones(t.n + 9, t.n + 9).tril()[9:, 9:].bool(),
    "one row's": lambda t: same(t)[1] & (t.j <= t.i),
    "future only": lambda t: t.ones().triu(1),
    "band": lambda t: t.ones().tril().triu(-4),
    "window": lambda t: (t.i - t.j >= 0) & (t.i - t.j < 6),
    "half the length": lambda t: (t.i >= t.j) & (t.i - t.j < t.n // 2),
    "window both ways": lambda t: (t.i - t.j).abs() <= 3,
    "chunks": lambda t: (t.i // 10 == t.j // 10) & (t.j <= t.i),
    "causal chunks": lambda t: t.i // 12 >= t.j // 12,
    "prefix": lambda t: (t.j <= t.i) | (t.j < 5),
    "documents": same,
    "causal documents": lambda t: same(t) * t.ones().tril(),
    "documents by position": lambda t: torch.ge(*pairs(t.positions)) & same(t),
    "documents with a window": lambda t: same(t) & (t.j <= t.i) & (t.j > t.i - 4),
    "padded keys": lambda t: t.real[:, None, None].bool(),
    "padded both ways": lambda t: torch.mul(*pairs(t.real)) > 0,
    "causal and padded": lambda t: t.ones().tril() & t.real[:, None, None].bool(),
    "additive": lambda t: t.ones(F64).mul(-math.inf).triu(1),
    "additive by where": lambda t: torch.where(same(t) & (t.j <= t.i), 0.0, -1e9).to(F64),
    "additive in place": filled_in_place,
    "additive padding": lambda t: inverted(t.real[:, None, None]),
    "sum of two": lambda t: additive(t.j <= t.i) + additive(t.real[:, None, None] > 0),
    "logarithm": lambda t: (same(t) & (t.j <= t.i)).to(F64).log(),
}
"""The formula alone shows that each query sees one range."""
OTHERS = {
    "holes": lambda t: (t.j <= t.i) & (t.documents[:, None, None] != 2),
    "other documents": lambda t: torch.ne(*pairs(t.documents)),
    "sinks": lambda t: (t.j <= t.i) & ((t.j < 2) | (t.i - t.j < 4)),
    "dilated": lambda t: (t.i - t.j) % 3 == 0,
    "positions alone": lambda t: torch.ge(*pairs(t.positions)),
    "by head": lambda t: t.j <= t.i - t.j[:4, None, None],
    "self too": lambda t: same(t) & (t.j < 9) | torch.eye(t.n, device=t.real.device).bool(),
    "floats": lambda t: t.i / 2 >= t.j / 2,
    "bytes that wrap": lambda t: t.i.to(torch.uint8) - t.j.to(torch.uint8) < 5,
    "slopes": lambda t: additive(t.j <= t.i) + (t.j - t.i) / 8,
    "mild penalty": lambda t: additive(same(t), -2.0),
    "finite, with hidden rows": lambda t: inverted((t.j <= t.i) * t.real[:, None, None]),
    "twice finite": lambda t: additive(t.j <= t.i, -1e9) + additive(pairs(t.real)[1] > 0, -1e9),
}
MATRICES = {
    "written in part": lambda t: t.ones().tril().index_fill_(0, t.j[3:5], False),
    "rolled and transposed": lambda t: same(t).roll(1, -1).mT,
    "numbers from other dims": lambda t: (t.i - t.j).abs()[..., None].permute(2, 0, 1)[0] < 3,
    "rolled": lambda t: same(t).roll(1, -1),
    "written through a view": lambda t: (mask := t.ones().tril(), mask[:4, :4].fill_(True))[0],
}
"""These have to be built."""
MASKS = RANGES | OTHERS | MATRICES


@contextlib.contextmanager
def small_blocks():
    with (
        mock.patch.object(layout, "block_size", lambda _: 8),
        mock.patch.object(operators, "block_size", lambda _: 8),
    ):
        yield


def attend(make, qkv, t, **options):
    return F.scaled_dot_product_attention(*qkv, make(t), enable_gqa=True, **options).sin().sum()


def operands(n, rows=2, size=8, dtype=F64):
    return [randn(rows, heads, n, size, seed=i, dtype=dtype) for i, heads in enumerate([4, 2, 2])]


def example(device="cpu"):
    return tokens([[11, 1, 17], [3, 26]], [(0, 22), (5, 29)], device)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_gives_eager_modes_result_and_is_built_only_if_it_must_be(name):
    loss, qkv, t = functools.partial(attend, MASKS[name]), operands(29), example()
    step = fshard.jit(fshard.value_and_grad(loss))
    with small_blocks(), mock.patch.object(ranges, "_scanned", wraps=ranges._scanned) as scanned:
        close(step(qkv, t), autograd(lambda qkv: loss(qkv, t), qkv))
    assert bool(squares(step.plan(qkv, t), 29)) == (name in MATRICES)
    assert scanned.called == (name not in RANGES)


def composed(rng):
    """A random mask, and whether it must be built."""
    names = rng.sample(sorted(MASKS), rng.randint(1, 3))
    joins = [rng.choice([torch.logical_and] * 3 + [torch.logical_or, torch.ne]) for _ in names[1:]]
    low = rng.choice([None, None, -math.inf, -1e9, torch.finfo(F64).min])

    def make(t):
        parts = (x if x.dtype == torch.bool else x == 0 for x in (MASKS[n](t) for n in names))
        mask = next(parts)
        for join, part in zip(joins, parts, strict=True):
            mask = join(mask, part)
        return mask if low is None else additive(mask, low)

    return make, not MATRICES.keys().isdisjoint(names)


def random_tokens(rng, n, device):
    def lengths():
        cuts = sorted(rng.sample(range(1, n), rng.choice([0, 1, 2, 3, 10])))
        return [b - a for a, b in zip([0, *cuts], [*cuts, n], strict=True)]

    def real():
        return rng.choice([(0, n), (0, rng.randrange(n)), (rng.randrange(n), n), (2, n - 3)])

    return tokens([lengths(), lengths()], [real(), real()], device)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(6), slow(range(6, 24))], ids=["few", "many"])
@on_both(2)
def test_random_masks_match_eager_mode_on_ranks_whose_lengths_differ(mesh, seeds):
    def loss(make, w, batch):
        x, t = batch
        return attend(make, [part @ w[i] for i, part in enumerate(x)], t)

    w = randn(3, 8, 8, seed=9) / 3
    for seed in seeds:
        rng = random.Random(seed)
        make, is_built = composed(rng)
        dynamic = (lambda _, x: {2: 1, 4: 2}.get(x.ndim)) if seed % 3 == 2 else None
        ours = functools.partial(loss, make)
        ours = fshard.remat(ours) if seed % 2 else ours
        step = fshard.jit(fshard.value_and_grad(fshard.fsdp(ours)), dynamic=dynamic)
        for lengths in ((29, 37), (41, 23) if dynamic else (29, 37)):
            batches = [(operands(n), random_tokens(rng, n, mesh.device)) for n in lengths]
            args = fshard.shard(w, mesh), batches[mesh.rank]
            with small_blocks():
                _, grad = step(*args)
            mean = lambda w: sum(loss(make, w, x) for x in batches) / 2  # noqa: E731
            close(grad, autograd(mean, w)[1], 1e-9)
        assert is_built or not squares(step.plan(*args), (29, 37)[mesh.rank]), seed


def test_sequences_show_exactly_what_the_ranges_do():
    def shown(group, row, box):
        """By flash attention's definition."""
        ahead = j - (j[:, None] + box.key_end - box.query_end)
        inside = torch.zeros(2, n, n, dtype=torch.bool)
        inside[row, box.queries, box.keys] = True
        window = n if group.window is None else group.window
        return inside & (ahead <= (0 if group.causal else n)) & (ahead >= -window)

    n, found = 7, 0
    j, rng = torch.arange(n), random.Random(0)
    for _ in range(300):
        steps = [rng.choice([(0, 0, 0, 1), (0, 1, 1, 1, 1, 1, 1, 3), (0,), (1,)]) for _ in range(2)]
        low, high = (torch.tensor(rng.choices(x, k=2 * n)).view(2, n).cumsum(1) for x in steps)
        low, high = (low - rng.randrange(4)).clamp(0, n), (high + rng.randrange(4)).clamp(max=n)
        mask = (low[..., None] <= j) & (j < high[..., None])
        bounds = (x.where(low < high, 0) for x in (low, high))
        given = ranges.Ranges(*bounds, exact=torch.ones(2, n, dtype=torch.bool))
        if groups := layout.arrange(given, 2, n, torch.device("cpu")).sequences:
            found += 1
            assert torch.equal(
                sum(shown(x, *one) for x in groups for one in x.members), mask.long()
            )
    assert found > 100


VARIABLE_LENGTH = (
    *("band", "window both ways", "chunks", "prefix", "future only", "documents", "padded keys"),
    *("causal documents", "documents with a window", "padded both ways", "causal and padded"),
)


@pytest.mark.parametrize("efficient", [False, True])
@on(slow("sim 1"))
def test_a_gpus_kernels_give_the_values_of_float64(mesh, efficient):
    def takes(backend, device, dtype, *sizes):
        return efficient == (backend == SDPBackend.EFFICIENT_ATTENTION)

    dtype, tolerance = (torch.float32, 1e-4) if efficient else (torch.bfloat16, 0.1)
    qkv, t = operands(29, dtype=dtype), example(mesh.device)
    choice = mock.patch.object(kernels, "_takes", takes) if efficient else contextlib.nullcontext()
    with small_blocks(), choice:
        for name in (*VARIABLE_LENGTH, "causal chunks", "holes", "by head"):
            loss = functools.partial(attend, MASKS[name], scale=0.4)
            step = fshard.jit(fshard.grad(loss))
            step.plan(qkv, t)
            with AttentionCalls() as seen:
                grads = [x.to(F64) for x in step(qkv, t)]
            expected = autograd(functools.partial(loss, t=t), [x.to(F64) for x in qkv])[1]
            close(grads, expected, tolerance)
            used = {call.kernel.removeprefix("_scaled_dot_product") for call in seen.calls}
            if efficient:
                assert {x.split("_")[1] for x in used} == {"efficient"}, name
            elif name in VARIABLE_LENGTH and name != "future only":
                assert used == {f"_flash_attention_{x}ward.default" for x in ("for", "back")}, name


@pytest.mark.parametrize(
    ("name", "scores", "masked"),
    [
        ("causal documents", 11**2 + 1 + 17**2 + 3**2 + 26**2, False),
        ("padded keys", 29 * 22 + 29 * 24, False),
        ("causal and padded", 22**2 + 7 * 22 + 24**2, False),
        ("window", 2 * (8 * 8 + 2 * 8 * 13 + 5 * 10), True),
    ],
)
def test_what_a_mask_hides_is_not_computed(name, scores, masked):
    step, args = fshard.jit(functools.partial(attend, MASKS[name])), (operands(29), example())
    with small_blocks():
        step(*args)
        with AttentionCalls() as seen:
            step(*args)
    assert seen.scores == scores and {call.masked for call in seen.calls} == {masked}


FORMS = {
    "one key head": ([(2, 4, 29, 8), (2, 1, 29, 8), (2, 1, 29, 8)], slice(None)),
    "wider values": ([(2, 4, 29, 8), (2, 4, 29, 8), (2, 4, 29, 12)], slice(None)),
    "fewer queries": ([(2, 4, 9, 8), (2, 4, 29, 8), (2, 4, 29, 8)], slice(20, None)),
    "broadcast batch": ([(2, 4, 29, 8), (1, 4, 29, 8), (1, 4, 29, 8)], slice(None)),
}


@pytest.mark.parametrize("name", ["causal and padded", "finite, with hidden rows"])
@pytest.mark.parametrize("form", FORMS)
def test_operands_of_other_shapes_match_eager_mode(form, name):
    def loss(qkv, t):
        out = F.scaled_dot_product_attention(*qkv, MASKS[name](t)[:, :, queries])
        return out.view(-1).cumsum(0).sin().sum()  # This relies on eager mode's strides.

    shapes, queries = FORMS[form]
    qkv, t = [randn(*shape, seed=i) for i, shape in enumerate(shapes)], example()
    step = fshard.jit(fshard.value_and_grad(loss))
    with small_blocks():
        close(step(qkv, t), autograd(lambda qkv: loss(qkv, t), qkv))
    assert bool(squares(step.plan(qkv, t), 29)) == (form == "broadcast batch")


@pytest.mark.parametrize("name", ["causal documents", "window", "additive padding"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_close_to_float64_as_in_eager_mode(name, autocast):
    def loss(qkv, t):
        mask = MASKS[name](t)
        with torch.autocast("cpu", enabled=autocast):
            return attend(lambda _: mask if mask.dtype == torch.bool else mask.float(), qkv, t)

    qkv, t = operands(29, dtype=torch.float32 if autocast else torch.bfloat16), example()
    exact = autograd(lambda x: attend(MASKS[name], x, t), [x.to(F64) for x in qkv])[1]
    with small_blocks():
        value, ours = fshard.jit(fshard.value_and_grad(loss))(qkv, t)
    eager_value, eager = autograd(lambda qkv: loss(qkv, t), qkv)
    assert value.dtype == eager_value.dtype == torch.bfloat16
    for a, b, true in zip(ours, eager, exact, strict=True):
        assert a.dtype == b.dtype and (a - true).norm() < 1.5 * (b - true).norm()


@pytest.mark.parametrize("when", ["before attention", "before backward"])
def test_a_write_to_a_masks_vector_does_not_reach_the_mask(when):
    def loss(qkv, t):
        documents = t.documents.clone()
        mask = torch.eq(*pairs(documents)) & (t.i - t.j != 2)
        if when == "before attention":
            documents[:, 5:] = 0
        out = attend(lambda _: mask, qkv, t)
        documents.zero_()
        return out

    qkv, t = operands(29), example()
    close(fshard.jit(fshard.value_and_grad(loss))(qkv, t), autograd(lambda x: loss(x, t), qkv))


def test_a_mask_from_outside_a_microbatch_is_not_built():
    def gradient(w, x, t):
        mask = MASKS["window"](t)
        loss = fshard.fsdp(lambda w, x: attend(lambda _: mask, [y @ w for y in x], t))
        return fshard.accumulate(loss, 2)(w, x)

    args = planned(randn(8, 8, seed=0)), operands(29), example()
    assert not squares(fshard.jit(gradient).plan(*args), 29)


def test_a_constant_mask_that_each_layer_builds_is_proved_once():
    def loss(qkv, t):
        windows = (lambda t, w=w: t.ones().tril().triu(-w) for w in (3, 5, 3, 5, 3))
        return sum(attend(make, qkv, t) for make in windows)

    qkv, t = operands(29), example()
    with mock.patch.object(ranges, "prove", wraps=ranges.prove) as prove:
        close(fshard.jit(loss)(qkv, t), loss(qkv, t))
    assert prove.call_count == 2


@on(slow("sim 1"))
def test_a_causal_mask_is_dropped_before_a_kernel_that_takes_no_mask_can_refuse_it(mesh):
    qkv, t = operands(29, dtype=torch.bfloat16), example(mesh.device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        ours = fshard.jit(functools.partial(attend, MASKS["tril"]))(qkv, t)
    assert ours == attend(lambda _: None, qkv, t, is_causal=True)


def test_attention_keeps_to_the_kernel_that_the_user_chose():
    step, args = fshard.jit(functools.partial(attend, same)), (operands(29), example())
    with sdpa_kernel(SDPBackend.MATH):
        step(*args)
        with AttentionCalls() as seen:
            close(step(*args), attend(same, *args))
    assert not seen.calls


@pytest.mark.parametrize("make", [lambda t: t.ones()[1:].tril(), lambda t: t.ones(torch.long)])
def test_a_mask_that_torch_refuses_is_refused(make):
    with pytest.raises(RuntimeError):
        attend(make, operands(29), example())
    with pytest.raises(RuntimeError):
        fshard.jit(functools.partial(attend, make))(operands(29), example())


def test_a_learned_bias_gets_its_gradient():
    def loss(given, t):
        *qkv, bias = given
        return attend(lambda t: additive(same(t)) + bias, qkv, t)

    given, t = [*operands(29), randn(29, seed=5)], example()
    close(fshard.jit(fshard.value_and_grad(loss))(given, t), autograd(lambda x: loss(x, t), given))


def test_a_second_derivative_works_where_it_does_in_eager_mode():
    def penalty(qkv, t):
        loss = functools.partial(attend, lambda t: same(t)[0])  # Three dims get the unfused kernel.
        return sum(x.square().sum() for x in torch.func.grad(loss)(qkv, t))

    qkv, t = operands(29), example()
    close(fshard.jit(fshard.grad(penalty))(qkv, t), torch.func.grad(penalty)(qkv, t))


def test_remat_keeps_attention_if_it_is_told_to_keep_torchs_kernel():
    def count(save):
        loss = fshard.remat(functools.partial(attend, same), save=save)
        ops = fshard.jit(fshard.value_and_grad(loss)).plan(operands(29), example())._program.ops
        return sum(isinstance(op.target, operators.Forward) for op in ops)

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    assert (count(None), count(lambda op: op is kernel)) == (2, 1)


def test_a_window_is_priced_by_the_scores_that_it_shows():
    def work(make):
        step = fshard.jit(fshard.grad(functools.partial(attend, make)))
        return sum(x.work.flops for x in step.plan(operands(29), example())._steps)

    shown = int(MASKS["window"](example()).sum())
    full = work(lambda t: None)
    assert work(MASKS["window"]) == pytest.approx(full * shown / 29**2, rel=1e-3)
    assert work(same) == full / 2


@pytest.mark.parametrize("dtype", [torch.float32, slow(torch.bfloat16)])
@pytest.mark.parametrize("name", ["causal documents", "causal and padded", "dilated", "slopes"])
def test_the_operators_allocate_no_more_than_they_tell_a_budget(name, dtype):
    def make(t):
        mask = MASKS[name](t)
        return mask.float() if mask.is_floating_point() else mask

    qkv, t = operands(700, 1, 32, dtype), tokens([[300, 400]], [(0, 600)])
    step = fshard.jit(fshard.grad(functools.partial(attend, make)))
    plan = step.plan(qkv, t)
    ours = [op for op in plan._program.ops if hasattr(op.target, "formula")]
    assert len(ours) == 3 or name in ("dilated", "slopes")
    most = max(op.target.workspace(op) for op in ours)
    assert allocator.peak(step, qkv, t)[1] <= plan.peak_bytes + most


def test_planning_a_constant_mask_takes_nothing_quadratic():
    def loss(q, window):
        ones = torch.ones(n, n, dtype=torch.bool, device=q.device)
        mask = ones.tril().triu(-window)
        return F.scaled_dot_product_attention(q, q, q, mask).sum()

    n = 2**19  # The mask would take 256 GiB.
    q = planned(torch.empty(8, 1, n, 8, dtype=torch.bfloat16, device="meta"), 8, "meta")
    for window in (n, 100):
        plan = fshard.jit(fshard.grad(fshard.fsdp(loss))).plan(q, window)
        ours = {type(op.target) for op in plan._program.ops if hasattr(op.target, "formula")}
        assert ours == ({operators.Forward, operators.Backward} if window < n else set())
        assert plan.peak_bytes < 2**30
