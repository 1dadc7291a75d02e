"""A projection and its cross-entropy run in chunks, and give what plain PyTorch does."""

import json

import pytest
import torch
import torch.nn.functional as F

import fshard

from support.oracle import autograd, close, over, planned, randn
from support.pool import on, on_both

CLASSES, WIDTH = 4096, 6


def weights(dtype=torch.float64):
    shapes = {"embed": (CLASSES, WIDTH), "head": (CLASSES, WIDTH), "bias": (CLASSES,)}
    return {k: randn(*shape, seed=i, dtype=dtype) for i, (k, shape) in enumerate(shapes.items())}


def tokens(rank, length=1100, device="cpu"):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(CLASSES, (2, length), generator=generator).to(device)


def hidden(p, x, **options):
    return F.embedding(x, p["embed"], **options).tanh()


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def plain(p, x):
    return entropy(F.linear(hidden(p, x), p["head"]), x.flip(1))


def shifted(p, x):
    logits = F.linear(hidden(p, x), p["head"], p["bias"])
    return entropy(logits[:, :-1, :].contiguous(), x[:, 1:])


def tied(p, x):
    return entropy(F.linear(hidden(p, x, padding_idx=7), p["embed"]), x.flip(1))


def capped(p, x):
    logits = (hidden(p, x) @ p["head"].T.contiguous() + p["bias"][None]) * 0.7
    return entropy((3 * torch.tanh(logits / 3))[:, 2:], x[:, :-2])


def squashed(p, x):
    return entropy(F.linear(hidden(p, x), p["head"]).mul_(0.5).tanh(), x)


def ignoring(p, x):
    labels, of_classes = x.where(x % 3 > 0, -100), p["bias"].detach().abs()
    return entropy(F.linear(hidden(p, x), p["head"]), labels, weight=of_classes)


def masked(p, x):
    each = entropy(F.linear(hidden(p, x), p["head"]), x % 9, reduction="none", ignore_index=4)
    mask = x.flatten() % 2
    return (each * mask).sum() / mask.sum()


def with_penalty(p, x):
    loss = entropy(F.linear(hidden(p, x), p["head"]), x, reduction="sum") / x.numel()
    loss += p["bias"].square().mean()
    return loss


def squared(p, x):
    """Its cotangent depends on its value."""
    return shifted(p, x) ** 2


def from_log_probs(p, x):
    log_probs = F.linear(hidden(p, x), p["head"]).log_softmax(-1)
    return F.nll_loss(log_probs[:, :-1].flatten(0, 1), x[:, 1:].flatten())


def gathered(p, x):
    log_probs = F.linear(hidden(p, x), p["head"]).div(1).log_softmax(-1)[:, :-1]
    return -(log_probs.gather(-1, x[:, 1:, None])[..., 0] * (x[:, 1:] % 2)).mean()


def int32_labels(p, x):
    log_probs = F.linear(hidden(p, x), p["head"]).log_softmax(-1)
    return -log_probs.gather(-1, (x[..., None] % 3).int()).mean()


def byte_labels(p, x):
    """As a byte, the ignored label -100 is 156."""
    return entropy(F.linear(hidden(p, x), p["head"]), (155 + x % 3).byte())


def transposed(p, x):
    return F.cross_entropy(F.linear(hidden(p, x), p["head"]).mT, x, reduction="none")[1].mean()


def twice_gathered(p, x):
    log_probs, labels = F.linear(hidden(p, x), p["head"]).log_softmax(-1), x[..., None]
    return (log_probs.gather(2, labels) - 2 * log_probs.gather(2, labels.flip(1))).mean()


def two_heads(p, x):
    return plain(p, x) + 0.5 * tied(p, x)


def recomputed(p, x):
    return (fshard.remat(shifted) if torch.compiler.is_compiling() else shifted)(p, x)


def z_loss(p, x):
    logits = F.linear(hidden(p, x), p["head"])
    return entropy(logits, x) + logits.logsumexp(-1).square().mean()


def centred(p, x):
    logits = F.linear(hidden(p, x), p["head"])
    return entropy(logits - logits.mean(1, keepdim=True), x)


def smoothed(p, x):
    return entropy(F.linear(hidden(p, x), p["head"]), x, label_smoothing=0.1)


def focal(p, x):
    each = entropy(F.linear(hidden(p, x), p["head"]), x, reduction="none")
    return (each * (1 - (-each).exp())).mean()


def hooked(p, x):
    logits = F.linear(hidden(p, x), p["head"])
    logits.register_hook(torch.abs)
    return entropy(logits[:, 1:], x[:, 1:])


CHUNKED = [plain, shifted, tied, capped, squashed, ignoring, masked, with_penalty, squared]
CHUNKED += [from_log_probs, gathered, transposed, two_heads, recomputed, int32_labels, byte_labels]
LEFT_ALONE = [z_loss, centred, smoothed, focal, hooked, twice_gathered]


def chunks(plan):
    return json.loads(plan.to_json()).get("loss_chunks")


def check(mesh, loss, lengths, **options):
    xs = [tokens(rank, length, mesh.device) for rank, length in enumerate(lengths)]
    step = fshard.jit(fshard.value_and_grad(fshard.fsdp(loss)), **options)
    params = fshard.shard(weights(), mesh)
    close(step(params, xs[mesh.rank]), autograd(over(loss, xs), weights()), 1e-9)
    return step.plan(params, xs[mesh.rank])


@on(2)
def test_each_form_of_loss_is_chunked_and_right(mesh):
    for loss in CHUNKED:
        plan = check(mesh, loss, [150, 141])
        assert chunks(plan)[0][0] == 2, loss


@on(2)
def test_logits_that_serve_anything_else_are_left_alone(mesh):
    for loss in LEFT_ALONE:
        assert not chunks(check(mesh, loss, [140, 140])), loss


@on_both(2)
def test_one_rank_may_chunk_while_another_does_not(mesh):
    plan = check(mesh, tied, [1100, 3])
    assert bool(chunks(plan)) == (mesh.rank == 0)


@on(2)
def test_a_loss_that_goes_through_a_collective_first(mesh):
    def averaged(p, x):
        return fshard.pmean(shifted(p, x), mesh) ** 2

    xs = [tokens(rank, 150) for rank in range(2)]
    step = fshard.jit(fshard.value_and_grad(fshard.fsdp(averaged)))
    args = fshard.shard(weights(), mesh), xs[mesh.rank]
    close(step(*args), autograd(lambda p: over(shifted, xs)(p) ** 2, weights()), 1e-9)
    assert chunks(step.plan(*args))


@on(1)
def test_dynamic_sizes_share_one_loop(mesh):
    step = fshard.jit(fshard.value_and_grad(shifted), dynamic=lambda _, x: [1] * (x.shape[0] == 2))
    plans = set()
    for length in (200, 9, 333):
        x = tokens(0, length)
        close(step(weights(), x), autograd(lambda p: shifted(p, x), weights()), 1e-9)
        plans.add(id(step.plan(weights(), x)))
    assert len(plans) == 1 and chunks(step.plan(weights(), x))


@on(1)
def test_evaluation_and_rows_that_are_all_ignored(mesh):
    x = tokens(0, 150)
    close(fshard.jit(masked)(weights(), x), masked(weights(), x))
    assert chunks(fshard.jit(masked).plan(weights(), x))
    value, grads = fshard.jit(fshard.value_and_grad(ignoring))(weights(), x * 3 % 4095)
    assert value.isnan() and not any(grad.any() for grad in grads.values())


@on(1)
def test_a_label_out_of_range_is_an_error(mesh):
    step = fshard.jit(lambda p, x, y: entropy(F.linear(hidden(p, x), p["head"]), y))
    for label in (CLASSES, -1):
        with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
            step(weights(), tokens(0, 150), torch.full((2, 150), label))


@on_both(1)
def test_narrow_dtypes_lose_no_more_than_without_chunks(mesh):
    def widened(p, x):
        return 1024 * entropy(F.linear(hidden(p, x), p["head"], p["bias"]).float(), x.flip(1))

    x, params = tokens(0, device=mesh.device), weights(torch.float32)
    for loss, dtype in ((widened, torch.bfloat16), (widened, torch.half), (plain, torch.bfloat16)):
        gradient, exact = fshard.grad(fshard.cast(loss, dtype)), fshard.grad(loss)(params, x)
        ours, whole = fshard.jit(gradient)(params, x), gradient(params, x)
        assert chunks(fshard.jit(gradient).plan(params, x))
        for name in exact:
            assert (ours[name] - exact[name]).norm() <= 1.1 * (whole[name] - exact[name]).norm()


def test_no_product_is_repeated_and_the_logits_are_never_whole():
    x, logits = tokens(0, 2001), 4002 * CLASSES * 8
    plan = fshard.jit(fshard.grad(fshard.fsdp(plain))).plan(planned(weights()), x)
    assert json.loads(plan.to_json())["flops"] == 3 * 2 * 4002 * CLASSES * WIDTH
    assert plan.peak_bytes < logits / 10 and "16 chunks of up to 251 rows" in str(plan)


def test_logits_that_are_returned_are_left_alone():
    def both(p, x):
        logits = F.linear(hidden(p, x), p["head"])
        return entropy(logits, x), logits

    assert not chunks(fshard.jit(fshard.grad(both, has_aux=True)).plan(weights(), tokens(0)))
