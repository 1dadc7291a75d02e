"""What row tiles save for losses other than plain cross-entropy.

python -m benchmarks.row_tiles [--only heads|dpo-memory|dpo-speed] [--memory MiB] [--rounds 3]

The bytes that a step moves on a GPU are in `benchmarks.gpu_work`.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fshard
from benchmarks import gauges, report
from benchmarks.contestants import RATE, Step, fsdp2
from benchmarks.workloads import WORKLOADS, Llama, batch
from fshard.plan.passes.tiling import tile_rows
from fshard.sharding.pytree import Tree

VOCABULARY, WIDTH, RANKS, ROWS, LENGTH = 128256, 4096, 8, 2, 16384
"""Llama-3's head, and its batch."""


def log_probs(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def cross_entropy(logits: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def with_accuracy(logits: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits, teacher, labels) + (logits.argmax(-1) == labels).float().mean()


def z_loss(logits: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(logits, teacher, labels) + 1e-4 * logits.logsumexp(-1).square().mean()


def dpo(logits: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    chosen, rejected = (log_probs(logits, labels) - log_probs(teacher, labels)).sum(1).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()


def grpo(logits: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    own, advantage = log_probs(logits, labels), labels[:, :1].float().cos()
    ratio = (own - own.detach()).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()


def kl(logits: Tensor, teacher: Tensor, labels: Tensor) -> Tensor:
    ours, theirs = logits.log_softmax(-1), teacher.log_softmax(-1)
    return F.kl_div(ours, theirs, log_target=True, reduction="sum")


LOSSES = {"Cross-entropy": cross_entropy, "With accuracy": with_accuracy, "z-loss": z_loss}
LOSSES |= {"DPO": dpo, "GRPO": grpo, "KL to a teacher": kl}


def head_plan(loss: Callable[..., Tensor]) -> fshard.Plan:
    """The gradient of a layer and a head in bfloat16. The teacher is the head on other rows."""

    def meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def objective(weights: Tree, x: Tensor, labels: Tensor) -> Tensor:
        ours, theirs = ((h @ weights["layer"] @ weights["head"].T).float() for h in (x, 2 * x))
        return loss(ours, theirs.detach(), labels)

    mesh = fshard.abstract_mesh({"shard": RANKS}, device="meta")
    weights = fshard.shard({"layer": meta(WIDTH, WIDTH), "head": meta(VOCABULARY, WIDTH)}, mesh)
    step = fshard.jit(fshard.value_and_grad(fshard.fsdp(objective)))
    return step.plan(weights, meta(ROWS, LENGTH, WIDTH), meta(ROWS, LENGTH, dtype=torch.long))


def heads() -> None:
    rows = [["Loss", "Planned GiB", "With no tiles", "FLOP over no tiles"], ["---"] + ["--:"] * 3]
    for name, loss in LOSSES.items():
        tiled = head_plan(loss)
        with mock.patch.object(tile_rows, "_tiled", lambda program, *_: program):
            whole = head_plan(loss)
        ours, theirs = (json.loads(plan.to_json())["flops"] for plan in (tiled, whole))
        sizes = (f"{plan.peak_bytes / 2**30:.1f}" for plan in (tiled, whole))
        rows.append([name, *sizes, f"{ours / theirs:.2f}"])
    print(report.markdown(rows), flush=True)


class Preferences(nn.Module):
    """DPO on the Llama of `real`, against a frozen copy. The first half of the rows are chosen."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.policy = Llama(WORKLOADS["real"]).llama
        self.reference = copy.deepcopy(self.policy).requires_grad_(False)

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.policy.model.layers, *self.reference.model.layers]

    def forward(self, tokens: Tensor) -> Tensor:
        inputs, labels = tokens[:, :-1], tokens[:, 1:]
        with torch.no_grad():
            reference = log_probs(self.reference(inputs).logits, labels).sum(1)
        chosen, rejected = (log_probs(self.policy(inputs).logits, labels).sum(1) - reference).chunk(
            2
        )
        return -F.logsigmoid(0.01 * (chosen - rejected)).mean()


def planned(model: nn.Module, mesh: fshard.Mesh, memory: int | None) -> Step:
    apply, params, frozen, buffers = fshard.from_module(model)
    params, frozen, adamw = (
        fshard.shard(params, mesh),
        fshard.shard(frozen, mesh),
        fshard.optim.adamw(RATE),
    )

    def loss(params: Tree, frozen: Tree, tokens: Tensor) -> Tensor:
        return apply(params | frozen, buffers, tokens)[0]

    def train(params: Tree, moments: Tree, frozen: Tree, tokens: Tensor) -> tuple[Tree, Tensor]:
        value, grads = fshard.value_and_grad(fshard.fsdp(loss))(params, frozen, tokens)
        return adamw.step(params, grads, moments), value

    jitted = fshard.jit(train, donate=(0, 1), schedule=fshard.Schedule(memory=memory))
    state = params, adamw.init(params)

    def step(tokens: Tensor) -> Tensor:
        nonlocal state
        state, value = jitted(*state, frozen, tokens)
        return value

    return step


TRAINERS = {"fshard": planned, "FSDP2": lambda model, mesh, _: fsdp2(model, mesh, dtype=None)}


def timed(step: Step, mesh: fshard.Mesh, pairs: int) -> tuple[float, float]:
    """The seconds of one step, and its loss. The batch stays, so a wrong update shows in that."""
    tokens = batch(WORKLOADS["real"]._replace(rows=2 * pairs), 0, mesh.rank)
    fshard.psum(0, mesh).item()
    start = time.perf_counter()
    loss = step(tokens).item()
    return fshard.pmax(time.perf_counter() - start, mesh).item(), fshard.pmean(loss, mesh).item()


def peak(mesh: fshard.Mesh, name: str, pairs: int, memory: int | None) -> int:
    """The most resident memory of any rank during a second step."""
    step = TRAINERS[name](Preferences(), mesh, memory)
    timed(step, mesh, pairs)
    gauges.forget_peak()
    timed(step, mesh, pairs)
    return int(fshard.pmax(gauges.resident(), mesh))


def speed(mesh: fshard.Mesh, pairs: int, memory: int | None, rounds: int) -> list[float]:
    """FSDP2's time over fshard's, in each round but a first."""
    steps, ratios = {name: make(Preferences(), mesh, memory) for name, make in TRAINERS.items()}, []
    for number in range(1 + rounds):
        order = list(steps)[:: -1 if number % 2 else 1]
        found = {name: timed(steps[name], mesh, pairs) for name in order}
        (ours, loss), (theirs, their_loss) = found["fshard"], found["FSDP2"]
        if abs(loss - their_loss) > 1e-3:
            raise SystemExit(f"The losses differ: {loss} and FSDP2's {their_loss}.")
        ratios.append(theirs / ours)
    return ratios[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["heads", "dpo-memory", "dpo-speed"])
    parser.add_argument("--pairs", type=int, default=1, help="of 1,024-token rows, on each rank")
    parser.add_argument("--memory", type=int, help="a budget for fshard's DPO step, in MiB")
    parser.add_argument("--rounds", type=int, default=3)
    options, ranks = parser.parse_args(), {"ranks": 2, "device": "cpu"}
    step = options.pairs, options.memory and options.memory * report.MIB
    if options.only in (None, "heads"):
        heads()
    if options.only in (None, "dpo-memory"):
        ours, theirs = (fshard.launch(peak, x, *step, **ranks)[0] for x in TRAINERS)
        sizes = f"{theirs / report.MIB:.0f} MiB over {ours / report.MIB:.0f}"
        print(f"DPO, FSDP2's peak over fshard's: {theirs / ours:.2f} ({sizes})", flush=True)
    if options.only in (None, "dpo-speed"):
        ratios = fshard.launch(speed, *step, options.rounds, **ranks)[0]
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"DPO, speed over FSDP2: {spread}")


if __name__ == "__main__":
    main()
