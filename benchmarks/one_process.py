"""The memory that all ranks of an example take together, in one process or in one each.

python -m benchmarks.one_process [EXAMPLE] [--ranks 64] [--processes]
"""

import argparse
import functools
import runpy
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
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--processes", action="store_true", help="start one for each rank")
    options = parser.parse_args()
    ranks, processes = options.ranks, options.processes
    results = fshard.launch(train, options.example, ranks=ranks, processes=processes)
    peak = sum(peak for _, peak in results) if processes else gauges.resident()
    losses, _ = results[0]
    print(f"{ranks} ranks: peak {peak / 2**20:.0f} MiB, loss {losses[0]:.3f} -> {losses[-1]:.3f}")
