"""How true a plan's peak memory is, and what planning a large model costs, and how near the
estimate comes to published runs.

python -m benchmarks.planning [--only peak|scale|published]
"""

import argparse
import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

import fshard
from benchmarks import gauges
from benchmarks.workloads import WORKLOADS
from fshard.cli import llama
from fshard.cli.main import main
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import local_tensor
from fshard.utils.errors import size

TOLERANCE = 0.1

# Width, hidden width, layers and heads; then the most seconds and bytes that planning may take.
LLAMAS = {
    "8B": ((4096, 14336, 32, 32), 60, 2 * 2**30),
    "70B": ((8192, 28672, 80, 64), 180, float("inf")),
}


CPU_WORKLOADS = ("small", "wide", "long")

# torchtitan's Llama-3 8B at 8,192 tokens a sequence, on H100s: recomputation, compiled, ranks,
# sequences per rank, tokens per second and rank, and reserved GiB. Sources: docs/benchmarks.md.
PUBLISHED = [
    ("full", True, 8, 1, 7006, 32.07),
    ("selective", True, 8, 1, 7890, 52.44),
    ("selective", False, 8, 1, 5600, 49.59),
    ("selective", False, 8, 2, 5762, None),
    ("selective", False, 128, 2, 5605, None),
]


def planned_and_measured(mesh: fshard.Mesh, name: str) -> tuple[int, int]:
    """`peak_bytes`, and the arguments plus the most that torch's allocator held during a step."""
    *sizes, rows, length = WORKLOADS[name]
    config, batch = llama.Config(*sizes), (rows, length)
    params, adamw = llama.init(config, mesh), fshard.optim.adamw()
    gradient = fshard.value_and_grad(fshard.fsdp(functools.partial(llama.loss, config)))

    def train(
        params: Tree, moments: Tree, tokens: Tensor, targets: Tensor
    ) -> tuple[Tree, Tree, Tensor]:
        value, grads = gradient(params, tokens, targets)
        return *adamw.step(params, grads, moments), value

    step = fshard.jit(train, donate=(0, 1))
    data = [torch.randint(config.vocabulary, batch) for _ in range(2)]
    arguments = params, adamw.init(params), *data
    planned = step.plan(*arguments).peak_bytes
    resident = sum(local_tensor(x).nbytes for x in pytree.leaves(arguments))
    # The first call, so that a buffer which later calls reuse would be seen too.
    return planned, resident + gauges.allocated(lambda: step(*arguments))


def all_workloads(mesh: fshard.Mesh) -> dict[str, tuple[int, int]]:
    return {name: planned_and_measured(mesh, name) for name in CPU_WORKLOADS}


def peak(ranks: int) -> bool:
    print(f"Peak of live tensors, fp32 AdamW step, {ranks} ranks; the rank with the larger error")
    os.environ["FSHARD_SHARED_MEMORY"] = "0"  # The allocator would not see the shared buffers.
    results, met = fshard.launch(all_workloads, ranks=ranks, device="cpu"), True
    for name in CPU_WORKLOADS:
        planned, measured = max((r[name] for r in results), key=lambda x: abs(x[0] / x[1] - 1))
        error = planned / measured - 1
        met &= abs(error) <= TOLERANCE
        print(
            f"  {name:<6} planned {size(planned):>10}  measured {size(measured):>10} {error:+.1%}"
        )
    return met


def llama_config(width: int, hidden: int, layers: int, heads: int) -> dict[str, object]:
    return {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
    }


def scale() -> bool:
    print("fshard plan --ranks 1024, as a whole process")
    met = True
    for name, (sizes, most_seconds, most_bytes) in LLAMAS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(llama_config(*sizes)))
            command = [sys.executable, "-m", "fshard", "plan", "--model", folder]
            begin = time.perf_counter()
            with subprocess.Popen(
                [*command, "--ranks=1024", "--json"], stdout=subprocess.PIPE
            ) as p:
                report = json.load(p.stdout)
                used = os.wait4(p.pid, 0)[2]
        wall, cpu = time.perf_counter() - begin, used.ru_utime + used.ru_stime
        resident = used.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        met &= cpu <= most_seconds and resident <= most_bytes
        print(
            f"  {name:<4} {report['parameters']:>14,} parameters  CPU {cpu:5.1f} s  wall "
            f"{wall:5.1f} s  resident {size(resident):>10}  planned peak "
            f"{size(report['peak_bytes'])}"
        )
    return met


@functools.cache
def estimated(ranks: int, batch: int, remat: bool) -> tuple[float, float]:
    """Tokens per second and rank, and GiB, of Llama-3 8B on H100s."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama_config(*LLAMAS["8B"][0])))
        words = [f"--model={folder}", f"--ranks={ranks}", f"--batch={batch}", *["--remat"] * remat]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(["plan", "--hardware=h100", "--length=8192", "--json", *words])
    report = json.loads(output.getvalue())
    return batch * 8192 / report["estimate"]["seconds"], report["peak_bytes"] / 2**30


def published() -> bool:
    print("fshard plan --hardware h100 over published runs; selective ones beside both extremes")
    met = True
    for recomputation, compiled, ranks, batch, speed, gib in PUBLISHED:
        print(f"  {recomputation}, {compiled=}, {ranks} x {batch}: {speed} tokens/s, {gib} GiB")
        for remat in [True] if recomputation == "full" else [True, False]:
            ours, peak = estimated(ranks, batch, remat)
            share = f" ({peak / gib:.0%})" if gib else ""
            print(f"    {remat=}: {ours:.0f} ({ours / speed - 1:+.0%}), {peak:.1f} GiB{share}")
        if recomputation == "full":
            # The published run holds its logits and ours does not, so ours is well below it.
            met &= abs(ours / speed - 1) <= 0.2 and peak <= gib
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["peak", "scale", "published"])
    parser.add_argument("--ranks", type=int, default=2, help="for the peak")
    options = parser.parse_args()
    parts = {"peak": lambda: peak(options.ranks), "scale": scale, "published": published}
    met = [part() for name, part in parts.items() if options.only in (None, name)]
    sys.exit(0 if all(met) else "A target was missed.")
