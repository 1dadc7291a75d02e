"""What one step asks of a GPU, beside FSDP2. These are counts on the null device, and no timings.

make bench-cuda ARGS="[--model llama-1b] [--ranks 64] [--tokens 4096] [--profile] ..."

Each contestant is rank 0 of a job of its own, and trains a Hugging Face model with AdamW, in
bfloat16 over float32.
"""

import argparse
import gc
import multiprocessing
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn

from benchmarks.contestants import CONTESTANTS

from support.null_device import job, log
from support.null_device.traffic import Traffic

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
MODELS = {
    "llama-8b": ("llama", 128256, 4096, 14336, 32, 32, 8, False),
    "llama-1b": ("llama", 128256, 2048, 8192, 16, 32, 8, True),
    "qwen-7b": ("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
    "gemma-2b": ("gemma", 256000, 2048, 16384, 18, 8, 1, True),
    "pythia-1b": ("gpt_neox", 50304, 2048, 8192, 16, 8, 8, False),
}
"""The sizes of Llama-3 8B, Llama-3.2 1B, Qwen2.5 7B, Gemma 2B and Pythia 1B."""
PEERS = {"fshard compiled": "FSDP2 compiled", "fshard": "FSDP2", "fshard lazy": "FSDP2"}
WARM_UP, TIMED = 2, 7


class Counts(NamedTuple):
    moved: Counter[str]
    """Bytes by kernel, outside products and attention."""
    launches: Counter[str]
    waits: int
    nccl_bytes: int
    allocated: int
    reserved: int
    host_seconds: float

    def figures(self) -> dict[str, float]:
        return {
            "GB moved": self.moved.total() / 1e9,
            "Launches": self.launches.total(),
            "Host waits": self.waits,
            "NCCL GB": self.nccl_bytes / 1e9,
            "Peak GiB": self.allocated / 2**30,
            "Reserved GiB": self.reserved / 2**30,
            "Host ms": self.host_seconds * 1e3,
        }


class LanguageModel(nn.Module):
    """From tokens to their loss."""

    def __init__(self, name: str, layers: int | None) -> None:
        super().__init__()
        kind, *sizes = MODELS[name]
        fields = dict(zip(_FIELDS, sizes, strict=True), use_cache=False)
        fields["num_hidden_layers"] = layers or fields["num_hidden_layers"]
        config = transformers.AutoConfig.for_model(kind, **fields)
        self.model = transformers.AutoModelForCausalLM.from_config(config)

    @property
    def blocks(self) -> nn.ModuleList:
        return self.model.base_model.layers

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(input_ids=tokens, labels=tokens).loss


def count(name: str, options: argparse.Namespace) -> Counts:
    warnings.filterwarnings("ignore", "CUDA libdevice")
    mesh = job.rank_zero_of(options.ranks)
    log.fill.value = 1  # transformers asks whether positions only rise, and hears that they do.
    with mesh.device:
        model = LanguageModel(options.model, options.layers)
    step = CONTESTANTS[name](model, mesh, dtype=torch.bfloat16)
    del model
    gc.collect()
    torch.cuda.empty_cache()
    tokens = torch.zeros(1, options.tokens, dtype=torch.long, device=mesh.device)

    def host_seconds() -> float:
        torch.cuda.synchronize()
        start = time.process_time()
        step(tokens)
        return time.process_time() - start

    for _ in range(WARM_UP):
        host_seconds()
    torch.cuda.reset_peak_memory_stats()
    seconds = min(host_seconds() for _ in range(TIMED))
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    torch.cuda.synchronize()
    with log.logged() as calls:
        step(tokens)
    with Traffic() as traffic:
        step(tokens)
    torch.cuda.synchronize()
    torch.distributed.destroy_process_group()
    launches, waits = Counter(calls.names("launch")), len(calls.names("wait"))
    return Counts(traffic.by_kernel, launches, waits, calls.nbytes("nccl"), *peaks, seconds)


def table(results: dict[str, Counts]) -> str:
    rows = {name: counts.figures() for name, counts in results.items()}
    columns = list(next(iter(rows.values())))
    lines = [["", *columns], ["---", *["--:"] * len(columns)]]
    lines += [[name, *(f"{x:,.4g}" for x in row.values())] for name, row in rows.items()]
    for ours, peer in PEERS.items():
        if ours in rows and peer in rows:
            pairs = zip(rows[ours].values(), rows[peer].values(), strict=True)
            lines.append([f"{ours} over {peer}", *(f"{a / b:.2f}" if b else "" for a, b in pairs)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def profile(counts: Counts) -> str:
    lines = [f"{n / 1e9:8.1f} GB  {name[:100]}" for name, n in counts.moved.most_common(25)]
    lines += [f"{n:8} x   {name[:100]}" for name, n in counts.launches.most_common(35)]
    return "\n".join(lines)


def main() -> None:
    usual = list(dict.fromkeys(name for pair in PEERS.items() for name in pair))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="llama-8b")
    parser.add_argument("--layers", type=int, help="default: the model's own")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--contestants", nargs="+", choices=usual, default=usual)
    parser.add_argument("--profile", action="store_true", help="list the kernels that count most")
    options, results = parser.parse_args(), {}
    for name in options.contestants:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[name] = process.submit(count, name, options).result()
        if options.profile:
            print(f"{name}\n{profile(results[name])}\n", flush=True)
    size = f"{options.model}, 1 x {options.tokens:,} tokens, rank 0 of {options.ranks}"
    print(f"{size}, torch {torch.__version__} on the null device\n\n{table(results)}")


if __name__ == "__main__":
    main()
