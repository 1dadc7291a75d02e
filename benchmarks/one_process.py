"""The memory that all ranks of an example take together, in one process and in one each.

python -m benchmarks.one_process [EXAMPLE] [--ranks 64] [--processes 4]
"""

import argparse
import functools
import runpy
import time
from pathlib import Path

import fshard
from benchmarks import gauges

EXAMPLES = Path(__file__).parents[1] / "examples"


@functools.cache
def program(name: str) -> dict:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def train(mesh: fshard.Mesh, name: str) -> tuple[list[float], int]:
    """The example's losses, and the peak resident memory of this rank's process."""
    return program(name)["main"](mesh), gauges.resident()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("example", nargs="?", default="functional_loop")
    parser.add_argument("--ranks", type=int, default=64, help="in one process")
    parser.add_argument("--processes", type=int, default=4, help="to compare with")
    options = parser.parse_args()
    for ranks, processes in ((options.ranks, False), (options.processes, True)):
        start = time.perf_counter()
        results = fshard.launch(train, options.example, ranks=ranks, processes=processes)
        seconds, (losses, _) = time.perf_counter() - start, results[0]
        peak = sum(peak for _, peak in results) if processes else gauges.resident()
        print(
            f"{ranks} ranks, {processes=}: peak {peak / 2**20:.0f} MiB, {seconds:.0f} s for "
            f"{len(losses)} steps, loss {losses[0]:.3f} -> {losses[-1]:.3f}",
            flush=True,
        )
