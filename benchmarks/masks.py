"""Masked attention: the speed of packed rows beside FSDP2, and how a plan grows with the length.

python -m benchmarks.masks [--only packed|length] [--ranks N] [--rounds N]
"""

import argparse
import statistics
import sys
import time

import torch
import transformers
from torch import Tensor

import fshard
from benchmarks import report
from benchmarks.contestants import fsdp2, planned_step
from benchmarks.speed import TOLERANCES
from benchmarks.workloads import WORKLOADS, Llama, batch

PACKED = WORKLOADS["real"]._replace(length=4096)
DOCUMENT = 256
LEAST_SPEEDUP = 1.8

LENGTHS = 50_000, 500_000
MOST_MEMORY_GROWTH, MOST_TIME_GROWTH = 12, 2
MASKS = {
    "causal": (None, None),
    "window of 4,096": (4096, None),
    "packed": (None, "position_ids"),
    "padded": (None, "attention_mask"),
    "packed, with the window": (4096, "position_ids"),
}
"""Each with its model's window, and the argument that makes transformers build it."""


class PackedLlama(Llama):
    """A row of its batch is (tokens, positions). Positions start again with each document."""

    def forward(self, packed: Tensor) -> Tensor:
        tokens, positions = packed.unbind(1)
        return self.llama(input_ids=tokens, position_ids=positions, labels=tokens).loss


def packed_batch(mesh: fshard.Mesh, number: int) -> Tensor:
    tokens = batch(PACKED, number, mesh.rank)[:, :-1]
    positions = torch.arange(PACKED.length).expand_as(tokens) % DOCUMENT
    return torch.stack([tokens, positions], 1).to(mesh.device)


def step_times(mesh: fshard.Mesh, rounds: int) -> dict[str, list[float]]:
    """The two take turns in the same processes. fshard goes first, and pays for the heap's growth.

    Before that, each takes a step on two documents, and fshard makes its plan.
    """
    steps = {}
    for name, contestant in {"fshard": planned_step, "FSDP2": fsdp2}.items():
        torch.manual_seed(0)
        steps[name] = contestant(PackedLlama(WORKLOADS["real"]), mesh, dtype=None)
        steps[name](packed_batch(mesh, rounds)[..., : 2 * DOCUMENT])
    steps["fshard"].plan(packed_batch(mesh, 0))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for number in range(rounds):
        given, losses = packed_batch(mesh, number), []
        for name in list(steps)[:: -1 if number % 2 else 1]:
            fshard.psum(0, mesh).item()
            start = time.perf_counter()
            loss = steps[name](given).item()
            times[name].append(fshard.all_gather(time.perf_counter() - start, mesh).max().item())
            losses.append(fshard.pmean(loss, mesh).item())
        if not abs(losses[0] / losses[1] - 1) < TOLERANCES["fp32"]:
            raise RuntimeError(f"The losses of step {number} differ: {losses}.")
    return times


def packed(ranks: int, rounds: int) -> bool:
    print(f"real, {PACKED.length} tokens in documents of {DOCUMENT}, fp32, {ranks} ranks")
    times = fshard.launch(step_times, rounds, ranks=ranks, timeout=7200)[0]
    results = {name: {"step_seconds": seconds} for name, seconds in times.items()}
    rows = [["", "Step, s", "Speed over FSDP2"], ["---", "--:", "--:"]]
    for name, seconds in times.items():
        speed = report.spread(results, "FSDP2", name)
        rows.append([name, f"{statistics.median(seconds):.1f}", speed])
    print(report.markdown(rows))
    return statistics.median(report.ratios(results, "FSDP2", "fshard")) >= LEAST_SPEEDUP


def planned(window: int | None, argument: str | None, length: int) -> tuple[int, float]:
    """The peak of a gradient on a GPU in bfloat16, and the CPU time that planning it takes."""
    config = transformers.MistralConfig(
        vocab_size=1024,
        hidden_size=1024,
        intermediate_size=2048,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        max_position_embeddings=length,
        sliding_window=window,
        use_cache=False,
    )
    model = fshard.meta_module(lambda: transformers.MistralForCausalLM(config))
    apply, params, _, buffers = fshard.from_module(model)
    params = fshard.shard(params, fshard.abstract_mesh({"shard": 8}, device="meta"))
    buffers = {name: x.to("meta") for name, x in buffers.items()}
    loss = fshard.cast(lambda p, given: apply(p, buffers, **given)[0].loss, torch.bfloat16)
    names = filter(None, ("input_ids", "labels", argument))
    given = {name: torch.empty(1, length, dtype=torch.long, device="meta") for name in names}
    start = time.process_time()
    plan = fshard.jit(fshard.grad(fshard.fsdp(loss))).plan(params, given)
    return plan.peak_bytes, time.process_time() - start


def length() -> bool:
    print(f"A Mistral of 4 layers, planned for {LENGTHS[0]:,} and for {LENGTHS[1]:,} tokens")
    planned(None, None, 64)  # The first plan also imports modules.
    rows = [["Mask", "GiB", "Growth", "Planning, s", "Growth"], ["---"] + ["--:"] * 4]
    met = True
    for name, mask in MASKS.items():
        (small, quick), (large, slow) = (planned(*mask, n) for n in LENGTHS)
        met &= large <= MOST_MEMORY_GROWTH * small and slow <= MOST_TIME_GROWTH * quick
        memory = f"{small / 2**30:.1f}, {large / 2**30:.1f}", f"{large / small:.1f}"
        rows.append([name, *memory, f"{quick:.1f}, {slow:.1f}", f"{slow / quick:.2f}"])
    print(report.markdown(rows))
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=["packed", "length"])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    parts = {"packed": lambda: packed(options.ranks, options.rounds), "length": length}
    met = [part() for name, part in parts.items() if options.only in (None, name)]
    sys.exit(0 if all(met) else "A target was missed.")
