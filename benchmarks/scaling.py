"""What grows with the number of ranks: the host's work for a step, and agreement.

python -m benchmarks.scaling [--only host|agreement]
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil
import torch

import fshard
from benchmarks.planning import LLAMAS, llama_config
from fshard import Mesh
from fshard.cli.plan import step as plan_models
from fshard.cli.plan.step import Workload
from fshard.core.comm_op import CommOp
from fshard.distributed import transport
from fshard.distributed.agreement import links
from fshard.distributed.agreement.consistency import agree
from fshard.distributed.transport import c10d
from fshard.distributed.transport.base import Work
from fshard.plan.ir.graph import Start

Collectives = list[tuple[CommOp, list[torch.Tensor]]]
ROUNDS = 15


def collectives_of(folder: str, ranks: int) -> tuple[int, Collectives]:
    """How many collectives the default plan has; its gathers and reductions, with operands."""
    mesh = fshard.abstract_mesh({"shard": ranks}, device="meta")
    model = plan_models.hugging_face(folder, mesh, remat=True)
    plan = Workload(model, mesh, (1, 8192), "bf16").plan(fshard.Schedule())
    starts = [op for op in plan._program.unrolled() if isinstance(op.target, Start)]
    return len(plan.collectives), [
        (op.target.comm, [torch.empty(v.shape, dtype=v.dtype, device="meta") for v in op.reads])
        for op in starts
        if not op.target.comm.is_explicit
    ]


def seconds_for(collectives: Collectives) -> float:
    start = time.perf_counter()
    for comm, operands in collectives:
        transport.start(comm, operands).wait()
    return time.perf_counter() - start


def host() -> bool:
    print("Host time for the collectives of a Llama-3 8B step: meta tensors, backend stubbed")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama_config(*LLAMAS["8B"][0])))
        plans = {ranks: collectives_of(folder, ranks) for ranks in (8, 1024)}

    def nothing(*_: object, **__: object) -> Work:
        return Work.ready([])

    with (
        mock.patch.object(c10d, "_launch", nothing),
        # On meta tensors these two run as Python, and on a GPU each is one launch.
        mock.patch.object(torch.ops.aten._chunk_cat, "out", nothing),
        mock.patch.object(torch, "split_with_sizes_copy", nothing),
    ):
        rounds = [{n: seconds_for(plans[n][1]) for n in plans} for _ in range(ROUNDS)]
    times = {ranks: statistics.median(one[ranks] for one in rounds) for ranks in plans}
    ratio = statistics.median(one[1024] / one[8] for one in rounds)
    for ranks, (count, _) in plans.items():
        print(f"  {ranks:>5} ranks: {times[ranks]:.3f} s, {count} collectives")
    print(f"  ratio {ratio:.2f}")
    return ratio <= 1.5 and times[1024] < 0.15 and all(n <= 140 for n, _ in plans.values())


def agreeing(mesh: Mesh) -> tuple[int, int]:
    """The messages that this rank sends in one agreement, and all its open connections."""
    real = links.SocketLink.send_bytes
    with mock.patch.object(links.SocketLink, "send_bytes", autospec=True, side_effect=real) as send:
        agree(mesh, [("the benchmark", "this")], "")
    return send.call_count, sum(bool(c.raddr) for c in psutil.Process().net_connections())


def agreement() -> bool:
    print("One agreement over sockets, on real ranks: the most of any rank")
    os.environ["FSHARD_SHARED_MEMORY"] = "0"
    met = True
    for ranks in (2, 4, 8, 16):
        messages, connections = map(max, *fshard.launch(agreeing, ranks=ranks, device="cpu"))
        print(f"  {ranks:>5} ranks: {messages} messages, {connections} connections", flush=True)
        met &= max(messages, connections) <= 3 * math.log2(ranks)
    return met


if __name__ == "__main__":
    parts = {"host": host, "agreement": agreement}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    met = [part() for name, part in parts.items() if only in (None, name)]
    sys.exit(0 if all(met) else "A target was missed.")
