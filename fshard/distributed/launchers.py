"""What `torchrun` and Slurm's `srun` tell a process about its job."""

import os
import re
from typing import NamedTuple

from fshard.utils import FshardError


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
    # A batch script and an interactive shell get the variables of task 0, but run only once.
    in_script = env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env
    if "SLURM_PROCID" in env and size > 1 and not in_script and "SLURM_PTY_PORT" not in env:
        return Task(int(env["SLURM_PROCID"]), size, "srun")
    return None


def local_rank() -> int | None:
    """This process's number among those of its host, if a launcher has said."""
    task = current_task()
    name = "SLURM_LOCALID" if task and task.launcher == "srun" else "LOCAL_RANK"
    return int(os.environ[name]) if os.environ.get(name) else None


def store_url(task: Task) -> str:
    """Where the ranks meet. Under `srun` that is the step's first node, on a port of its own."""
    if task.launcher == "torchrun":
        return "env://"
    env = os.environ
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    address, port = env.get("MASTER_ADDR") or first_node(nodes), env.get("MASTER_PORT")
    if not address:
        raise FshardError(
            f"This is task {task.rank} of {task.size} under srun, but Slurm has not listed the "
            "nodes. Set MASTER_ADDR to the host of task 0, and MASTER_PORT to a free port there."
        )
    step = 101 * int(env.get("SLURM_JOB_ID", 0)) + int(env.get("SLURM_STEP_ID", 0))
    return f"tcp://{address}:{port or 20000 + step % 9000}"  # Below Linux's ephemeral ports.


def first_node(nodes: str) -> str:
    """The first of a Slurm host list: `gpu[08-11,15],cpu1` begins with `gpu08`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
