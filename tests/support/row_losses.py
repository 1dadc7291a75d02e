"""Losses over a head with many classes, as users write them. None of them knows about tiles."""

import random

import torch
import torch.nn.functional as F

import fshard

from support.oracle import randn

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


def logits_of(p, x):
    return F.linear(hidden(p, x), p["head"], p["bias"])


def teacher(p, x):
    """Frozen, and with strided rows, for which torch takes `bmm`."""
    return F.linear(hidden(p, x).detach().flip(-1)[:, :-1], p["head"].detach())


def next_log_probs(logits, x):
    return logits[:, :-1].log_softmax(-1).gather(-1, x[:, 1:, None])[..., 0]


def measured(p, x):
    logits = logits_of(p, x)
    seen = logits.detach()
    right = (seen[:, :-1].argmax(-1) == x[:, 1:]).double().mean()
    among = (seen.topk(5).indices == x[..., None]).any(-1).sum()
    spread = -(seen.softmax(-1) * seen.log_softmax(-1)).sum(-1).mean()
    others = seen.abs().max() + seen.mean() + seen.norm() + seen.isnan().any() + seen.std(-1).min()
    return entropy(logits, x) + right + among + spread + others


def dpo(p, x):
    reference = teacher(p, x).log_softmax(-1).gather(-1, x[:, 1:, None])[..., 0]
    ratios = next_log_probs(logits_of(p, x), x) - reference
    chosen, rejected = torch.stack([ratios[:, :2].sum(1), ratios[:, 2:].sum(1)], 1)
    return -F.logsigmoid(0.01 * (chosen - rejected)).mean()


def grpo(p, x):
    logits = logits_of(p, x)
    logits /= 0.9
    scores, mask = logits[:, :-1].log_softmax(-1), x[:, 1:] % 7 > 0
    ratio = (scores.gather(-1, x[:, 1:, None])[..., 0] + 9).exp()
    advantage = x[:, :1].double().cos()
    each = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    each = each - 0.01 * (scores.exp() * scores).sum(-1)
    return -((each * mask).sum(1) / mask.sum(1)).mean()


def distilled(p, x):
    ours, theirs = logits_of(p, x)[:, :-1].log_softmax(-1), teacher(p, x).softmax(-1)
    return F.kl_div(ours, theirs, reduction="batchmean") / x.shape[1]


def regressed(p, x):
    ours, theirs = logits_of(p, x)[:, :-1], teacher(p, x)
    return F.mse_loss(ours, theirs) + F.binary_cross_entropy_with_logits(ours, theirs.sigmoid())


def soft_labels(p, x):
    target = F.one_hot(x, CLASSES).double() * 0.9 + 0.1 / CLASSES
    return F.cross_entropy(logits_of(p, x).flatten(0, 1), target.flatten(0, 1))


def indexed(p, x):
    log_probs, labels = logits_of(p, x).flatten(0, 1).log_softmax(-1), x.flatten() - 9
    some = log_probs[:, torch.arange(0, 50, 7, device=x.device)]
    return some.mean() - log_probs[torch.arange(len(labels), device=x.device), labels].mean()


def lora(p, x):
    h = hidden(p, x)
    logits = F.linear(h, p["head"].detach()) + 2 * F.linear(
        h[..., :2] - h[..., 2:4], p["head"][:, :2]
    )
    return entropy(logits, x)


def by_einsum(p, x):
    return entropy(torch.einsum("btd,vd->btv", hidden(p, x), p["head"]), x)


def two_vocabularies(p, x):
    h = hidden(p, x)
    return entropy(torch.cat([F.linear(h, p["head"]), F.linear(h, p["embed"])], -1), 2 * x)


def each_sequence(p, x):
    logits = logits_of(p, x)
    sums = torch.stack([row.logsumexp(-1) for row in logits])
    return (sums - logits.gather(-1, x[..., None]).squeeze(-1)).mean()


def halves(p, x):
    pairs = zip(logits_of(p, x).chunk(2), x.chunk(2), strict=True)
    chosen, rejected = (next_log_probs(*pair).sum() for pair in pairs)
    return F.softplus(0.01 * (chosen - rejected))


def by_sequence(p, x):
    return logits_of(p, x).softmax(-1).square().sum((1, 2)).square().sum()


def batch_centred(p, x):
    logits = logits_of(p, x)
    return entropy(logits - logits.mean((0, 1)), x)


def normalised(p, x):
    logits = F.layer_norm(logits_of(p, x), (CLASSES,), p["bias"], p["bias"].flip(0))
    return entropy(F.rms_norm(logits, (CLASSES,)), x)


def banned(p, x):
    """Each sequence has its own mask over the classes."""
    mask = (torch.arange(CLASSES, device=x.device) + x[:, :1, None]) % 5 == 0
    return logits_of(p, x).masked_fill(mask, -9.0).logsumexp(-1).mean()


def expected_logit(p, x):
    logits = logits_of(p, x)
    return torch.einsum("btv,btv->bt", logits.softmax(-1), logits).mean()


def two_softmaxes(p, x):
    logits, labels = logits_of(p, x), x[..., None]
    first, second = logits.log_softmax(-1), logits.log_softmax(-1)
    return first.gather(-1, labels).mean() - 2 * second.gather(-1, labels.flip(1)).mean()


def squared_z_loss(p, x):
    return z_loss(p, x) ** 2


def running_over_rows(p, x):
    return entropy(logits_of(p, x).cumsum(1), x)


def shifted_in_place(p, x):
    logits = logits_of(p, x)[:, :-1]
    logits /= 0.7
    return entropy(logits, x[:, 1:])


def top_classes(p, x):
    """Its backward reads nothing wide."""
    return logits_of(p, x).topk(4).values.log_softmax(-1)[..., 0].mean()


def noisy(p, x):
    logits = logits_of(p, x)
    return entropy(logits + torch.rand_like(logits) * 0, x)


def overwritten(p, x):
    logits = logits_of(p, x)
    logits[..., 3] = -9.0
    logits[:, :5, 7:9] *= 2
    return entropy(logits, x)


ONE_LOOP = [plain, shifted, tied, capped, squashed, ignoring, masked, with_penalty, squared]
ONE_LOOP += [from_log_probs, gathered, transposed, int32_labels, byte_labels, twice_gathered]
ONE_LOOP += [z_loss, smoothed, focal, hooked, measured, grpo, distilled, regressed, soft_labels]
ONE_LOOP += [indexed, lora, by_einsum, two_vocabularies, each_sequence, normalised, banned]
ONE_LOOP += [expected_logit, two_softmaxes, squared_z_loss, overwritten, shifted_in_place]
LOOPS = dict.fromkeys(ONE_LOOP, 1) | {two_heads: 2, recomputed: 2, halves: 1, by_sequence: 2}
LOOPS |= {top_classes: 2, dpo: 3, batch_centred: 3}
LEFT_WHOLE = {centred: "mean at", running_over_rows: "cumsum at", noisy: "draws random numbers"}

LABELS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def composed(seed):
    """A random loss that works row by row, over a head of any size, and labels of any dtype."""

    def loss(p, x):
        rng, logits, total = random.Random(seed), logits_of(p, x), 0
        dtype, classes = rng.choice(LABELS), len(p["bias"])
        for _ in range(rng.randint(1, 2)):
            y, labels = logits, (x % (classes - 9)).to(dtype)
            for _ in range(rng.randint(0, 3)):
                y, labels = _changed(rng, y, labels)
            total = total + _reduced(rng, _per_token(rng, y, labels))
        return total

    return loss


def _changed(rng, y, labels):
    span = slice(rng.choice([0, 1, 2]), rng.choice([None, -1, -2]), rng.choice([1, 1, 2]))
    return rng.choice([
        lambda: (y[:, span], labels[:, span]),
        lambda: (y[-1:], labels[-1:]),
        lambda: (y.tensor_split([3], 1)[1], labels[:, 3:]),
        lambda: (torch.cat([part.sin() for part in y.split(1)]), labels),
        lambda: (y.tanh() * 3, labels),
        lambda: (y.clone().mul_(0.5), labels),
        lambda: (y - y.amax(-1, keepdim=True).detach(), labels),
        lambda: (y * (labels[:, :1, None] % 3 + 1), labels),
        lambda: (y * labels[0, :, None].double().cos(), labels),
        lambda: (y + y.new_ones(y.shape[-1]).cumsum(0) / 99, labels),
        lambda: (y[..., :-3], labels),
        lambda: (y.flip(-1).sort(-1).values, labels),
        lambda: (F.layer_norm(y, y.shape[-1:]), labels),
        lambda: (y.transpose(0, 1).exp().log1p().transpose(0, 1), labels),
        lambda: (y.masked_fill(labels[..., None] % 5 == 0, 0.0), labels),
    ])()  # fmt: skip


def _per_token(rng, y, labels):
    """Labels go to an operator in their own dtype, if it takes that."""
    target = labels if labels.dtype == torch.uint8 else labels.long()
    index = (labels if labels.dtype == torch.int32 else labels.long())[..., None]
    options = {"label_smoothing": rng.choice([0, 0.1]), "ignore_index": rng.choice([-100, 2])}
    if options["label_smoothing"]:
        target = target.long()
    return rng.choice([
        lambda: entropy(y, target, reduction="none", **options).view(labels.shape),
        lambda: entropy(y, target, **options).expand(labels.shape),
        lambda: y.log_softmax(-1).gather(-1, index)[..., 0],
        lambda: y.logsumexp(-1) - y.gather(-1, index).squeeze(-1),
        lambda: y.softmax(-1).square().sum(-1),
        lambda: y.topk(3).values.mean(-1) + (y.argmax(-1) == labels),
        lambda: y[..., 5] * y.var(-1),
    ])()  # fmt: skip


def _reduced(rng, each):
    return rng.choice([
        lambda: each.mean(),
        lambda: each.sum() ** 2 / each.numel(),
        lambda: each.mean(1).square().sum(),
        lambda: each.cumsum(1).mean(),
        lambda: each.sigmoid().square().sum(),
    ])()  # fmt: skip
