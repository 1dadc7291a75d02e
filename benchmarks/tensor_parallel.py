"""A tensor-parallel Hugging Face Llama on 2x2 ranks, beside FSDP2 with `parallelize_module`.

python -m benchmarks.tensor_parallel [--workloads small long] [--rounds 11] [--device cpu]

Both sides split the same layers, and make four all-reduces for each. They take turns in the same
processes, and a ratio is taken within each round. The last column is the share of a step that the
slowest rank spends in `jit`'s check of axes, including any wait for other ranks there.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, parallel

import fshard
from benchmarks import report
from benchmarks.contestants import RATE, Step
from benchmarks.workloads import WORKLOADS, Llama, batch
from fshard.plan.axes.check import AxisCheck
from fshard.sharding.pytree import Tree

AXES = {"shard": 2, "tensor": 2}
PEER = "FSDP2 + parallelize_module"
WARM_UP = 2


def torch_setup(model: nn.Module) -> nn.Module:
    """transformers' plan for Llama in torch's styles. Layers with one input share an all-reduce."""
    kind = next(model.parameters()).device.type
    grid = init_device_mesh(kind, tuple(AXES.values()), mesh_dim_names=tuple(AXES))
    whole = Replicate()
    plan = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=whole),
        "model.layers.*.*norm": parallel.PrepareModuleOutput(
            output_layouts=whole, desired_output_layouts=whole, use_local_output=False
        ),
        "model.layers.*.self_attn.[qkv]_proj": parallel.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": parallel.RowwiseParallel(),
        "model.layers.*.mlp.[gu]*_proj": parallel.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": parallel.RowwiseParallel(),
        "lm_head": parallel.ColwiseParallel(output_layouts=whole),
    }
    parallel.parallelize_module(model, grid["tensor"], plan)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=grid["shard"], reshard_after_forward=True)
    return model


def peer_step(folder: str, mesh: fshard.Mesh) -> Step:
    model = torch_setup(transformers.LlamaForCausalLM.from_pretrained(folder).to(mesh.device))
    groups: dict[object, list[nn.Parameter]] = {}
    for x in model.parameters():  # A fused kernel takes the DTensors of one mesh.
        groups.setdefault(x.device_mesh, []).append(x)
    adamw = torch.optim.AdamW([{"params": some} for some in groups.values()], RATE, fused=True)

    def step(tokens: Tensor) -> Tensor:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        return loss.detach()

    return step


def planned_step(folder: str, mesh: fshard.Mesh) -> Step:
    apply, params, _, buffers = fshard.from_pretrained(folder, mesh, tensor_axis="tensor")
    adamw = fshard.optim.adamw(RATE)

    def loss(params: Tree, tokens: Tensor) -> Tensor:
        return apply(params, buffers, input_ids=tokens, labels=tokens)[0].loss

    def train(params: Tree, moments: Tree, tokens: Tensor) -> tuple[Tree, Tensor]:
        value, grads = fshard.value_and_grad(fshard.fsdp(loss, local=apply.local))(params, tokens)
        return adamw.step(params, grads, moments), value

    planned, state = fshard.jit(train, donate=(0, 1)), (params, adamw.init(params))

    def step(tokens: Tensor) -> Tensor:
        nonlocal state
        state, value = planned(*state, tokens)
        return value

    return step


def timed(f: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = f(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return call


def measure(mesh: fshard.Mesh, folder: str, workload: str, rounds: int) -> report.Results:
    transformers.logging.disable_progress_bar()
    steps = {PEER: peer_step(folder, mesh), "fshard": planned_step(folder, mesh)}
    if mesh.device.type == "cpu":  # As on several hosts.
        os.environ["FSHARD_SHARED_MEMORY"] = "0"
        steps["fshard, sockets"] = planned_step(folder, fshard.make_mesh(AXES, device="cpu"))
    results = {name: {"step_seconds": [], "check_shares": [], "losses": []} for name in steps}
    checking: list[float] = []
    for method in ("vote", "finish"):
        setattr(AxisCheck, method, timed(getattr(AxisCheck, method), checking))
    for number in range(WARM_UP + rounds):
        tokens = batch(WORKLOADS[workload], number, mesh["shard"].rank)[:, :-1].to(mesh.device)
        for name in list(steps)[:: -1 if number % 2 else 1]:
            fshard.psum(0, mesh).item()
            checking.clear()
            start = time.perf_counter()
            loss = steps[name](tokens).item()
            seconds = fshard.pmax(time.perf_counter() - start, mesh).item()
            results[name]["losses"].append(fshard.pmean(loss, mesh).item())
            share = fshard.pmax(float(sum(checking)), mesh).item() / seconds
            if number >= WARM_UP:
                results[name]["step_seconds"].append(seconds)
                results[name]["check_shares"].append(share)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["small", "long"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda, if there is one")
    options = parser.parse_args()
    rows = [["Workload", "", "Step, ms", "Speed over the peer", "Check of axes"]]
    rows.append(["---", "---", "--:", "--:", "--:"])
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            Llama(WORKLOADS[workload]).llama.save_pretrained(folder)
            work = (measure, folder, workload, options.rounds)
            results = fshard.launch(*work, axes=AXES, device=options.device)[0]
        for name, result in results.items():
            torch.testing.assert_close(result["losses"], results[PEER]["losses"], rtol=1e-4, atol=0)
            milliseconds = f"{1000 * statistics.median(result['step_seconds']):.0f}"
            check = "" if name == PEER else f"{statistics.mean(result['check_shares']):.2%}"
            rows.append([workload, name, milliseconds, report.spread(results, PEER, name), check])
    print(f"{os.cpu_count()} cores, torch {torch.__version__}\n\n{report.markdown(rows)}")


if __name__ == "__main__":
    main()
