"""Peak resident memory per rank while loading and writing, against its shard plus one tensor.

    python -m benchmarks.loading [--ranks 2] [--model NAME]

Linux only: the peak is read from /proc. It exits with 1 if an operation passes its bound.
"""

import argparse
import gc
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import fshard
from benchmarks import gauges

MIB = 2**20
SLACK = 32 * MIB
"""Allowed for Python objects, read buffers and what the allocator keeps."""


def growth(work: Callable[[], Any]) -> tuple[int, Any]:
    """How far `work` raises the resident size at its peak, and its result."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets this process's earlier peak.
    before = gauges.resident("VmRSS")
    result = work()
    return gauges.resident() - before, result


def operations(
    mesh: fshard.Mesh, model: str | Path, out: Path
) -> tuple[dict[str, int], int, int, int]:
    """Each operation's growth and bound. Results are kept, so none reuses another's memory."""
    rows = {}

    def measure(name: str, work: Callable[[], Any]) -> Any:
        rows[name], result = growth(work)
        return result

    _, params, frozen, buffers = measure(
        "from_pretrained", lambda: fshard.from_pretrained(model, mesh, dtype=torch.float32)
    )
    weights = params | frozen
    shapes = {name: torch.empty(x.shape, device="meta") for name, x in weights.items()}
    kept = [measure("init", lambda: fshard.init(shapes, mesh, lambda _, x: x.normal_()))]
    measure("save", lambda: fshard.save(out / "saved", weights))
    kept.append(measure("load", lambda: fshard.load(out / "saved", weights)))
    measure(
        "export_pretrained",
        lambda: fshard.export_pretrained(out / "exported", weights | buffers, like=model),
    )
    lora = peft.LoraConfig(r=16, target_modules=r".*(_proj|embed_tokens)")
    kept.append(adapted := fshard.from_pretrained(model, mesh, dtype=torch.float32, lora=lora))
    tree = adapted[1] | adapted[2]
    measure(
        "export, merging",
        lambda: fshard.export_pretrained(out / "merged", tree, like=model, lora=lora, merge=True),
    )
    sizes = [x.nbytes for x in shapes.values()]
    return rows, sum(x.local.nbytes for x in weights.values()), max(sizes), sum(sizes)


def on_rank(
    mesh: fshard.Mesh, model: str | Path, scratch: Path
) -> tuple[dict[str, int], int, int, int]:
    operations(mesh, scratch / "tiny", scratch)  # Imports and first calls are not the model's cost.
    return operations(mesh, model, scratch)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    options = parser.parse_args()
    tiny = transformers.LlamaConfig(
        vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    with tempfile.TemporaryDirectory() as scratch:
        transformers.LlamaForCausalLM(tiny).save_pretrained(Path(scratch, "tiny"))
        results = fshard.launch(on_rank, options.model, Path(scratch), ranks=options.ranks)
    rows, shards, (largest, *_), (total, *_) = zip(*results, strict=True)
    print(
        f"{options.model} in float32 on {options.ranks} ranks: {total / MIB:.0f} MiB unsharded, "
        f"shard {max(shards) / MIB:.0f} MiB, largest tensor {largest / MIB:.0f} MiB"
    )
    print(f"{'operation':<20}{'peak growth, MiB':>18}{'bound, MiB':>12}")
    within = True
    for name in rows[0]:
        peak = max(row[name] for row in rows)
        bound = largest + (0 if name.startswith(("save", "export")) else max(shards))
        within &= peak <= bound + SLACK
        print(f"{name:<20}{peak / MIB:>18.0f}{bound / MIB:>12.0f}")
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
