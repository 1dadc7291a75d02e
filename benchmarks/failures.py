"""What a healthy step pays so that a failure or an interrupt reaches every rank.

python -m benchmarks.failures
"""

import contextlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from unittest import mock

import torch

import fshard
from benchmarks import contestants
from benchmarks.workloads import WORKLOADS, Decoder, batch
from fshard.distributed.worker import Job, Worker
from fshard.plan.runtime.executor import Progress

SIZE = WORKLOADS["small"]
ROUNDS = 200


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """No round at the end of a plan, and all waiting on the main thread."""

    def at_once(_: Worker, work: Callable[[], object]) -> Job[object]:
        job = Job(work)
        job.run()
        return job

    no_round = mock.patch.object(Progress, "finish", lambda _: None)
    with no_round, mock.patch.object(Worker, "submit", at_once):
        yield


def measure(mesh: fshard.Mesh) -> str:
    torch.manual_seed(0)
    step, tokens = contestants.planned_step(Decoder(SIZE), mesh), batch(SIZE, 0, mesh.rank)

    def seconds(guarded: bool) -> float:
        with contextlib.nullcontext() if guarded else unguarded():
            start = time.perf_counter()
            step(tokens).item()
            return time.perf_counter() - start

    seconds(True)
    rounds = [{way: seconds(way) for way in (i % 2 == 0, i % 2 == 1)} for i in range(ROUNDS)]
    added = statistics.median(times[True] - times[False] for times in rounds)
    ratio = statistics.median(times[True] / times[False] for times in rounds)
    return f"{1000 * added:.1f} ms added; ratio {ratio:.3f}"


if __name__ == "__main__":
    for name, switch in (("Shared memory", "1"), ("Sockets", "0")):
        os.environ["FSHARD_SHARED_MEMORY"] = switch
        print(f"{name}: {fshard.launch(measure, ranks=2, device='cpu')[0]}")
