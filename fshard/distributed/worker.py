"""Threads that do a process's waiting.

Python raises an interrupt only in the main thread, and only between two calls into C. So a wait in
gloo could not be interrupted there, and a protocol could be cut off between any two messages.
"""

import functools
import math
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

from fshard.distributed.in_process.turns import Rank, current_rank

T = TypeVar("T")


class Job(Generic[T]):
    """Simpler than a `Future`, whose locks an interrupt can leave held."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._running = [work], threading.Lock()
        self._results: list[T] = []
        self.error: BaseException | None = None
        self.done, self.rank = False, current_rank()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._results.append(self._work.pop()())
        except BaseException as error:
            self.error = error
        self.done = True
        self._running.release()

    def join(self, seconds: float = -1) -> None:
        if self.rank is not None:
            self.rank.wait(lambda: self.done, seconds if seconds >= 0 else math.inf)
        elif not self.done and self._running.acquire(timeout=seconds):
            self._running.release()

    def result(self) -> T:
        self.join()
        if self.error is not None:
            raise self.error
        return self._results[0]


class Worker:
    """Runs jobs in order, on a thread that starts with the first and ends with this object."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job[object] | None] = queue.SimpleQueue()
        self._name, self._rank, self._started = name, current_rank(), False
        self._thread = threading.Thread(None, _serve, f"fshard {name}", [self._jobs], daemon=True)
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def submit(self, work: Callable[[], T]) -> Job[T]:
        if (rank := self._rank) is not None:
            rank.check_may_wait()
            if not self._started:
                serve = functools.partial(_serve_in_turn, self._jobs, rank)
                rank.turns.start(rank, serve, self._name, stateless=True)
                self._started = True
        elif self._thread.ident is None:
            self._thread.start()
        self._jobs.put(job := Job(work))  # type: ignore[arg-type]
        return job

    def stop(self) -> None:
        """Ends the thread. One that is still waiting for another rank is left."""
        self._jobs.put(None)
        if self._thread.is_alive():
            self._thread.join(0.1)


def _serve(jobs: "queue.SimpleQueue[Job[object] | None]") -> None:
    while job := jobs.get():
        job.run()
        del job


def _serve_in_turn(jobs: "queue.SimpleQueue[Job[object] | None]", rank: Rank) -> None:
    """With no timeout, the wait fails only when all ranks have ended."""
    while rank.wait(lambda: not jobs.empty()) and (job := jobs.get()):
        job.run()
        del job
