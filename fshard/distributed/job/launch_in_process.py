"""Running a function on ranks that take turns in this process."""

import bdb
import contextlib
import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from fshard.distributed.connections import by_world
from fshard.distributed.in_process.own_state import (
    OwnState,
    refusing_shared_writes,
    sharing_forward_mode,
)
from fshard.distributed.in_process.turns import Rank, Turns, current_rank
from fshard.distributed.interrupts import repeating_dropped_interrupts
from fshard.utils.errors import PeerError

Result = TypeVar("Result")

_lock = threading.Lock()
"""Two launches at once would swap the process's state under each other."""


def run_in_process(work: Callable[[], Result], size: int, threads: int) -> list[Result]:
    """Each rank's result of `work`. If any fail, it raises the error that caused the others."""
    results: dict[int, Result] = {}
    errors: list[tuple[int, BaseException]] = []

    def main(rank: Rank, own_work: Callable[[], Result]) -> None:
        try:
            with turns.exposed(True):
                torch.set_num_threads(threads)
                torch.get_num_threads()  # Else this thread would later adopt another rank's count.
                results[rank.number] = own_work()
        except BaseException as error:
            errors.append((rank.number, error))
            if isinstance(error, bdb.BdbQuit):  # The others must not stop at that breakpoint too.
                turns.interrupt()
        rank.ended = True

    with contextlib.ExitStack() as stack:
        if current_rank() is None:
            stack.enter_context(_lock)
        stack.enter_context(refusing_shared_writes(work))
        stack.enter_context(sharing_forward_mode())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        state = OwnState(work)
        turns = Turns(state.switch_to)
        stack.enter_context(repeating_dropped_interrupts(turns.rearm))
        ranks = [Rank(turns, number, size) for number in range(size)]
        mains: dict[Rank, Callable[[], None]]
        mains = {rank: functools.partial(main, rank, state.add(rank)) for rank in ranks}
        try:
            turns.run(mains)
        finally:
            turns.switch_to = lambda _: None  # A rank that could not be killed may yet wake.
            state.switch_to(None)
            _disconnect(ranks)
        if errors:
            raise _cause(errors)
    return [results[number] for number in range(size)]


def _disconnect(ranks: list[Rank]) -> None:
    """A shard that a rank has returned is then like one that came from another process."""
    for rank in ranks:
        for world in rank.worlds:
            world.abstract = True
            del by_world[world]
        rank.newest.clear()
        rank.copies.clear()


def _cause(errors: list[tuple[int, BaseException]]) -> BaseException:
    """The first error that is not a rank's news of another's."""
    number, error = min(errors, key=lambda x: isinstance(x[1], PeerError))
    error.add_note(f"Raised on rank {number}.")
    return error
