"""How long a sequence Llama-3 8B trains on within one H100, with its state on the host.

python -m benchmarks.long_context [--cases 500000:256 1000000:512 ...] [--memory 72]

A case is a number of tokens, and the GiB of host memory for activations. These are plans of a whole
AdamW step, and their times are estimates. With `--allocator`, the gradient runs through torch's
CUDA allocators on the null device instead:

PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True PYTHONPATH=tests .venv-cuda/bin/python \\
    -m support.null_device .venv-cuda/bin/python -m benchmarks.long_context --allocator --cases ...
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch import Tensor

import fshard
from benchmarks import report
from benchmarks.planning import LLAMAS, llama_config
from fshard.sharding.pytree import Tree

GIB = 2**30
CONFIG = llama_config(*LLAMAS["8B"][0])
CASES = ["500000:256", "1000000:640"]


def planned(tokens: int, memory: float, host_memory: float) -> dict[str, str]:
    """What `fshard plan` finds, and how long it takes as a whole process."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        command = [sys.executable, "-m", "fshard", "plan", f"--model={folder}", "--json"]
        command += ["--ranks=1", f"--length={tokens}", "--offload=host"]
        command += [f"--memory={memory}GiB", f"--host-memory={host_memory}GiB"]
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            found = json.load(process.stdout)
            used = os.wait4(process.pid, 0)[2]
    budget, estimate = found["plan"]["budget"], found["estimate"]
    return {
        "Fits": "yes" if found["fits"] else "no",
        "Needs, GiB": f"{budget['needs'] / GIB:.1f}",
        "On the host, GiB": f"{budget['host_bytes'] / GIB:.0f}",
        "Estimated step, s": f"{estimate['seconds']:.1f}",
        "Of it waiting": f"{estimate['waiting'] / estimate['seconds']:.1%}",
        "Planning, CPU s": f"{used.ru_utime + used.ru_stime:.0f}",
        "Planning, wall s": f"{time.perf_counter() - start:.0f}",
    }


def allocated(tokens: int, memory: float, host_memory: float) -> dict[str, str]:
    """What the gradient holds on the null device. The update is left out, since the host would
    really compute it, on 120 GiB."""
    from support.null_device import job, log

    mesh = job.rank_zero_of(1)
    with mesh.device:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG))
        batch = torch.zeros(1, tokens, dtype=torch.int64)
    apply, params, _, buffers = fshard.from_module(model.train())
    params = fshard.to_host(fshard.shard(params, mesh))
    model.to("meta")
    torch.cuda.empty_cache()

    def loss(params: Tree, buffers: Tree, x: Tensor) -> Tensor:
        return apply(params, buffers, input_ids=x, labels=x, use_cache=False)[0].loss

    gradient = fshard.grad(fshard.offload(fshard.fsdp(fshard.cast(loss, torch.bfloat16))))
    schedule = fshard.Schedule(
        prefetch=2, keep_bytes=0, memory=memory * GIB, host_memory=host_memory * GIB
    )
    step = fshard.jit(gradient, schedule=schedule)
    budget = json.loads(step.plan(params, buffers, batch).to_json())["budget"]
    torch.cuda.reset_peak_memory_stats()
    step(params, buffers, batch)
    with log.logged() as calls:
        step(params, buffers, batch)
    torch.cuda.synchronize()
    return {
        "Needs, GiB": f"{budget['needs'] / GIB:.1f}",
        "Allocated, GiB": f"{torch.cuda.max_memory_allocated() / GIB:.1f}",
        "Reserved, GiB": f"{torch.cuda.max_memory_reserved() / GIB:.1f}",
        "On the host, GiB": f"{budget['host_bytes'] / GIB:.0f}",
        "Second step: pins": str(len(calls.names("pin"))),
        "Host waits": str(len(calls.names("wait"))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="TOKENS:GIB")
    parser.add_argument("--memory", type=float, default=72, help="the budget, in GiB")
    parser.add_argument("--allocator", action="store_true")
    options, rows = parser.parse_args(), []
    for case in options.cases:
        tokens, host_memory = map(int, case.split(":"))
        figures = (allocated if options.allocator else planned)(tokens, options.memory, host_memory)
        rows.append({"Tokens": f"{tokens:,}", "host_memory, GiB": str(host_memory), **figures})
    heads = list(rows[0])
    print(report.markdown([heads, ["--:"] * len(heads), *(list(row.values()) for row in rows)]))


if __name__ == "__main__":
    main()
