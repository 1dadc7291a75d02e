"""How much waiting prefetch hides, over a link that is really slow.

python -m benchmarks.overlap [--rate 500mbit 4gbit]

It runs itself in a network namespace of its own, whose loopback device is limited by a token
bucket. That needs `unshare`, `ip` and `tc`, and either root or user namespaces.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from typing import Any

import torch
from torch import Tensor

import fshard
from benchmarks import contestants
from benchmarks.workloads import WORKLOADS, Decoder, batch
from fshard.distributed.transport import base

SIZE = WORKLOADS["long"]


def measure(mesh: fshard.Mesh) -> dict[int, list[float]]:
    """For each prefetch, the median seconds of a step, and of waiting for collectives within it."""
    waited, wait = [], base.await_works

    def timed(*args: Any) -> list[Tensor]:
        start = time.perf_counter()
        results = wait(*args)
        waited.append(time.perf_counter() - start)
        return results

    base.await_works = timed
    steps, found = {}, {0: [], 1: []}
    for prefetch in found:
        torch.manual_seed(0)
        schedule = fshard.Schedule(prefetch=prefetch)
        steps[prefetch] = contestants.planned_step(Decoder(SIZE), mesh, schedule=schedule)
    for number in range(16):
        for prefetch, step in steps.items():
            fshard.psum(0, mesh)
            waited.clear()
            start = time.perf_counter()
            step(batch(SIZE, number, mesh.rank))
            times = torch.tensor([time.perf_counter() - start, sum(waited)])
            found[prefetch].append(fshard.pmean(times, mesh).tolist())
    return {k: [statistics.median(c) for c in zip(*v[1:], strict=True)] for k, v in found.items()}


def enter_own_network() -> None:
    """Runs this command again in a network namespace, unless this is that run."""
    if "BENCHMARK_OWN_NETWORK" not in os.environ:
        os.environ["BENCHMARK_OWN_NETWORK"] = "1"
        raise SystemExit(subprocess.call(["unshare", "--map-root-user", "--net", *sys.orig_argv]))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["FSHARD_SHARED_MEMORY"] = "0"


def limit_link(rate: str) -> None:
    limit = ["tbf", "rate", rate, "burst", "256kb", "limit", "64mb"]
    subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *limit], check=True)


def report(rate: str) -> None:
    limit_link(rate)
    found = fshard.launch(measure, ranks=2, device="cpu")[0]
    for prefetch, (step, waiting) in found.items():
        print(f"prefetch={prefetch}: {1000 * step:.0f} ms a step, {1000 * waiting:.0f} ms waiting")
    print(f"At {rate}, prefetch hides {1 - found[1][1] / found[0][1]:.0%} of the waiting")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    rates = ["1gbit", "1500mbit", "2gbit"]
    parser.add_argument("--rate", nargs="+", default=rates, help="shared by both directions")
    options = parser.parse_args()
    enter_own_network()
    for rate in options.rate:
        report(rate)


if __name__ == "__main__":
    main()
