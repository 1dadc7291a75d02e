"""Running a function on local processes."""

import base64
import contextlib
import functools
import io
import math
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from fshard.core.mesh import Mesh, checked_axes
from fshard.distributed import background
from fshard.distributed.agreement.consistency import all_gather_json, announce_end
from fshard.distributed.forks import keep_from_children
from fshard.distributed.interrupts import repeating_dropped_interrupts
from fshard.distributed.job import shipping
from fshard.distributed.job.devices import require_cpu
from fshard.distributed.job.environment import Task, current_task, keep_to_loopback
from fshard.distributed.job.launch_in_process import run_in_process
from fshard.distributed.job.make_mesh import fitted_axes, join, make_mesh
from fshard.utils.errors import FshardError, PeerError, RankError

Result = TypeVar("Result")

_SETTLING_SECONDS = 0.2
"""How long Ctrl-C is held back, so that all ranks leave a collective that one has left already."""
_UNWINDING_SECONDS = 5
"""How long the ranks get for their `finally` blocks, once one has failed."""


class _Failure(NamedTuple):
    traceback: str
    brief: str | None
    blames_peer: bool


class _Interrupted:
    """The outcome of a rank that raised `KeyboardInterrupt`."""


def launch(
    fn: Callable[..., Result],
    *args: Any,
    ranks: int | None = None,
    axes: Mapping[str, int] | None = None,
    device: torch.device | str | None = None,
    timeout: float | None = None,
    processes: bool = True,
) -> list[Result]:
    """Runs `fn(mesh, *args)` on local processes. Under `torchrun` or `srun`, it joins that job.

    If a rank fails, the others are ended, and the error shows that rank's traceback. Ctrl-C
    raises `KeyboardInterrupt` in every rank, and waits for them. A second one kills them.

    Args:
        fn: It is pickled, as are `args` and the results. One that a new process cannot import, such
            as a notebook's, is sent with copies of the variables that it uses.
        args: Its further arguments.
        ranks: How many ranks to start: by default as many as `axes` need, or one. Ignored in a job.
        axes, device, timeout: As for `make_mesh`.
        processes: With `False`, all ranks run in this process, one at a time, on the CPU, and no
            job is joined. `breakpoint()` then works, and a rank's exception is raised as it is.
            Each rank gets its own copy of `args`, and of the tensors and modules that `fn` uses.

    Returns:
        Each rank's result, by rank.

    Example:
        >>> results = fshard.launch(main, ranks=2)  # doctest: +SKIP
    """
    if processes and current_task():
        mesh = make_mesh(axes, device=device, timeout=timeout)
        result = _run(fn, mesh, args)
        if mesh.size == 1:
            return [result]
        texts = all_gather_json(mesh, base64.b64encode(pickle.dumps(result)).decode())
        return [pickle.loads(base64.b64decode(text)) for text in texts]
    if ranks is None:
        ranks = math.prod(size for _, size in checked_axes(axes)) if axes else 1
    if type(ranks) is not int or ranks < 1:
        raise FshardError(f"ranks is {ranks!r}. Pass a whole number, 1 or more.")
    fitted_axes(axes, ranks)
    if not processes:
        require_cpu(device)

        def main(fn: Callable[..., Result], args: Sequence[Any]) -> Result:
            return _run(fn, make_mesh(axes, timeout=timeout), args)

        return run_in_process(functools.partial(main, fn, args), ranks, _threads_per_rank(ranks))
    try:
        work = shipping.pack_work((fn, args, axes, device, timeout))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise FshardError(
            f"launch cannot send its function and arguments to new processes: {error}. Make that "
            "value within the function, or define the function at the top level of a module."
        ) from error
    with tempfile.TemporaryDirectory(prefix="fshard-") as folder:
        with open(os.path.join(folder, "work"), "wb") as file:
            file.write(work)
        with _processes(ranks, folder) as job, _passing_on(*job) as interrupted:
            results = _collect(*job, interrupted)
    if results is None:
        raise KeyboardInterrupt
    return results


def _run(fn: Callable[..., Result], mesh: Mesh, args: Sequence[Any]) -> Result:
    try:
        result = fn(mesh, *args)
    except (Exception, KeyboardInterrupt):
        with contextlib.suppress(Exception):  # A checkpoint that is half written may yet be needed.
            background.wait_for_all()
        raise
    background.wait_for_all()
    if mesh.size > 1:
        announce_end(mesh)
    return result


@contextlib.contextmanager
def _processes(ranks: int, folder: str) -> Iterator[tuple[list[BaseProcess], list[Connection]]]:
    context = multiprocessing.get_context("spawn")
    method = multiprocessing.get_start_method(allow_none=True)
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    try:
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank_main, args=(rank, ranks, folder, theirs, method))
            with shipping.spawning():
                process.start()
            theirs.close()
            processes.append(process)
            pipes.append(ours)
        yield processes, pipes
        _dismiss(processes, pipes, 30)
    except RankError:
        _interrupt(processes, pipes)
        _dismiss(processes, pipes, _UNWINDING_SECONDS)
        raise
    finally:
        for running in processes:
            running.kill()
        for running in processes:
            running.join()


def _dismiss(processes: Sequence[BaseProcess], pipes: Sequence[Connection], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for pipe in pipes:
        pipe.close()
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))


def _send(processes: Sequence[BaseProcess], number: int) -> None:
    for process in processes:
        if process.pid is not None and process.exitcode is None:
            os.kill(process.pid, number)


def _interrupt(processes: Sequence[BaseProcess], pipes: Sequence[Connection]) -> None:
    """A message in its pipe tells a rank that the signal is ours, and not the terminal's."""
    for pipe in pipes:
        with contextlib.suppress(OSError):
            pipe.send_bytes(b"")
    _send(processes, signal.SIGINT)


@contextlib.contextmanager
def _passing_on(
    processes: Sequence[BaseProcess], pipes: Sequence[Connection]
) -> Iterator[threading.Event]:
    """Lets the ranks decide what SIGTERM and the first SIGINT mean. The event tells of that one."""
    interrupted = threading.Event()

    def pass_on(number: int, _: object) -> None:
        if number == signal.SIGTERM:
            return _send(processes, number)
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()
        time.sleep(_SETTLING_SECONDS)
        _interrupt(processes, pipes)

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, pass_on))
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                undo.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, pass_on))
        yield interrupted


def _collect(
    processes: Sequence[BaseProcess], pipes: Sequence[Connection], interrupted: threading.Event
) -> list[Any] | None:
    """Each rank's result, or `None` if Ctrl-C has kept some rank from giving one."""
    results: dict[int, Any] = {}
    waiting = {pipe: rank for rank, pipe in enumerate(pipes)}
    symptom: RankError | None = None
    while waiting:
        # A rank that lost a peer is only a symptom. Give the cause a moment to show itself.
        if not (ready := wait(list(waiting), 2 if symptom and not interrupted.is_set() else None)):
            break
        rank = waiting.pop(ready[0])  # type: ignore[call-overload]
        try:
            outcome = pickle.loads(pipes[rank].recv_bytes())
        except (EOFError, ConnectionError):
            if not interrupted.is_set():
                raise _death(rank, processes[rank]) from None
            outcome = _Interrupted()  # While it was starting.
        if isinstance(outcome, _Interrupted):
            interrupted.set()
        elif not isinstance(outcome, _Failure):
            results[rank] = outcome
        else:
            error = RankError(f"Rank {rank} raised:\n\n{outcome.traceback}", outcome.brief)
            if not outcome.blames_peer:
                raise error
            symptom = symptom or error
    if interrupted.is_set() and len(results) < len(pipes):
        return None
    if symptom:
        raise symptom
    return [results[rank] for rank in range(len(pipes))]


def _death(rank: int, process: BaseProcess) -> RankError:
    deadline = time.monotonic() + 10
    while process.exitcode is None and time.monotonic() < deadline:
        time.sleep(0.01)  # `join` would wait for any children that it has forked.
    code = process.exitcode or 0
    if code < 0:
        hint = " If nothing else did that, memory ran out." if code == -signal.SIGKILL else ""
        message = f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}"
    else:
        message = (
            f"Rank {rank} exited with status {code} before it returned. If it never began, "
            'call launch under `if __name__ == "__main__":`, in a file.'
        )
    return RankError(message, message, terminated=code == -signal.SIGTERM)


def _rank_main(rank: int, ranks: int, folder: str, pipe: Connection, method: str | None) -> None:
    multiprocessing.set_start_method(method, force=True)  # Else data loaders would be spawned too.
    keep_from_children(pipe.fileno())
    threading.Thread(None, _end_with_parent, "fshard parent", [folder], daemon=True).start()
    _prepare_environment(rank, ranks)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A notebook's is a pipe, and would show nothing.
        sys.stdout.reconfigure(line_buffering=True)
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, functools.partial(_interrupt_once, pipe))
        with repeating_dropped_interrupts(functools.partial(_rearm, pipe)):
            outcome = _outcome(rank, ranks, folder)
            signal.signal(signal.SIGINT, _ignore)
    except KeyboardInterrupt:
        outcome = pickle.dumps(_Interrupted())
    was_interrupted = pipe.poll()
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.suppress(EOFError, ConnectionError):
        pipe.send_bytes(outcome)
        if not was_interrupted:  # Else a peer that waits for this rank must learn that it has gone.
            pipe.recv_bytes()  # Stay connected, so that peers do not mistake our end for the fault.
    if dist.is_initialized() and not was_interrupted:
        dist.destroy_process_group()


def _outcome(rank: int, ranks: int, folder: str) -> bytes:
    try:
        with open(os.path.join(folder, "work"), "rb") as file:
            fn, args, axes, device, timeout = shipping.unpack_work(file.read())
        # A file store opens no port, so jobs cannot collide.
        store = dist.FileStore(os.path.join(folder, "store"), ranks)  # type: ignore[attr-defined]
        mesh = join(Task(rank, ranks, "launch"), store, axes, device, timeout)
        return shipping.pack_result(_run(fn, mesh, args))
    except Exception as error:
        brief = str(error) if isinstance(error, FshardError) else None
        return pickle.dumps(_Failure(traceback.format_exc(), brief, isinstance(error, PeerError)))


def _interrupt_once(pipe: Connection, *_: object) -> None:
    """Raises `KeyboardInterrupt` for the parent's signal only, and not if a peer's interrupt is
    being handled already: this rank may then be saving."""
    if pipe.poll():
        signal.signal(signal.SIGINT, _ignore)
        error = sys.exception()
        if not (isinstance(error, PeerError) and KeyboardInterrupt.__name__ in str(error)):
            raise KeyboardInterrupt


def _rearm(pipe: Connection) -> Callable[[], None] | None:
    """Undoes `_interrupt_once`, if that is what interrupted this thread."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not _ignore:
        return None
    signal.signal(signal.SIGINT, functools.partial(_interrupt_once, pipe))
    return functools.partial(signal.pthread_kill, threading.get_ident(), signal.SIGINT)


def _ignore(*_: object) -> None:
    """Unlike `SIG_IGN`, this is not inherited, and may take over a signal that is pending."""


def _end_with_parent(folder: str) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(1)


def _prepare_environment(rank: int, ranks: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    keep_to_loopback(insist=True)
    torch.set_num_threads(_threads_per_rank(ranks))


def _threads_per_rank(ranks: int) -> int:
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // ranks)
