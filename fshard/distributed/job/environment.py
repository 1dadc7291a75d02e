"""What `torchrun` and Slurm's `srun` tell a process about its job."""

import contextlib
import os
import re
import socket
import sys
from typing import NamedTuple

from fshard.utils.errors import FshardError

_INTERACTIVE_STEP = str(0xFFFFFFFA)
"""The number that Slurm gives the step of `salloc`'s shell."""


class Task(NamedTuple):
    """One process of a job that a launcher has started."""

    rank: int
    size: int
    launcher: str


def current_task() -> Task | None:
    env = os.environ
    if all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return Task(int(env["RANK"]), int(env["WORLD_SIZE"]), "torchrun")
    size = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)
    if "SLURM_PROCID" in env and size > 1 and not _runs_once():
        return Task(int(env["SLURM_PROCID"]), size, "srun")
    return None


def _runs_once() -> bool:
    """Whether this is in a batch script or an interactive shell, which have task 0's variables.

    SLURM_PTY_PORT alone does not say: the tasks of an `srun` typed in such a shell inherit it.
    But `--pty` gives a terminal only to task 0 of its own step.
    """
    env = os.environ
    if env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env:
        return True
    if env.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return True
    task = env.get("SLURM_TASK_PID", "self")
    is_script = task == str(os.getpid()) and not hasattr(sys, "ps1")  # Then every task runs it.
    on_pty = "SLURM_PTY_PORT" in env and env["SLURM_PROCID"] == "0"
    return on_pty and not is_script and _has_terminal(task)


def _has_terminal(task: str) -> bool:
    """A notebook's kernel has none, but the task that started it has. A container may hide that."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", 0):
        return True
    return os.path.realpath(f"/proc/{task}/fd/0").startswith("/dev/pts/")


def local_rank() -> int | None:
    """This process's number among those of its host, if a launcher has said."""
    task = current_task()
    name = "SLURM_LOCALID" if task and task.launcher == "srun" else "LOCAL_RANK"
    return int(os.environ[name]) if os.environ.get(name) else None


def is_on_one_host(task: Task) -> bool:
    return task.launcher == "srun" and "" != _nodes() == first_node(_nodes())


def keep_to_loopback(*, insist: bool) -> None:
    """Has gloo and NCCL listen on no network. Unless we `insist`, the user's own choice stands."""
    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if insist or variable not in os.environ:
            os.environ[variable] = loopback


def store_url(task: Task) -> str:
    """Where the ranks meet. Under `srun` that is the step's first node, on a port of its own."""
    env = os.environ
    address, port = env.get("MASTER_ADDR") or first_node(_nodes()), env.get("MASTER_PORT")
    if not address or (task.launcher == "torchrun" and not port):
        raise FshardError(
            f"This is task {task.rank} of {task.size}, but nothing says where the tasks meet. "
            "Set MASTER_ADDR to the host of task 0, and MASTER_PORT to a free port there."
        )
    if is_on_one_host(task):
        address = "127.0.0.1"
    elif ":" in address:
        address = f"[{address.strip('[]')}]"
    step = 101 * int(env.get("SLURM_JOB_ID", 0)) + int(env.get("SLURM_STEP_ID", 0))
    return f"tcp://{address}:{port or 20000 + step % 9000}"  # Below Linux's ephemeral ports.


def _nodes() -> str:
    return os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", "")


def first_node(nodes: str) -> str:
    """The first of a Slurm host list: `gpu[08-11,15],cpu1` begins with `gpu08`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
