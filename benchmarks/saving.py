"""How long a save keeps training waiting, plain and in the background.

python -m benchmarks.saving [FOLDER]
"""

import statistics
import sys
import tempfile
import time

import torch

import fshard
from benchmarks.workloads import WORKLOADS, Decoder

ROUNDS = 7


def measure(mesh: fshard.Mesh, folder: str) -> str:
    torch.manual_seed(0)
    params = fshard.shard(fshard.from_module(Decoder(WORKLOADS["wide"]))[1], mesh)
    state = params, fshard.optim.adamw().init(params)

    def blocked(background: bool) -> float:
        fshard.psum(0, mesh).item()
        start = time.perf_counter()
        pending = fshard.save(folder, state, background=background)
        seconds = time.perf_counter() - start
        if background:
            pending.wait()
        return fshard.all_gather(seconds, mesh).max().item()

    rounds = [(blocked(False), blocked(True)) for _ in range(ROUNDS)]
    plain, background = map(statistics.median, zip(*rounds, strict=True))
    ratios = [b / a for a, b in rounds]
    size = 3 * sum(4 * x.shape.numel() for x in params.values()) / 2**20
    return (
        f"{size:.0f} MiB: plain {plain:.2f} s, background {background:.2f} s; ratio "
        f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        print(fshard.launch(measure, scratch, ranks=2)[0])
