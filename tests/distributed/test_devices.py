"""Choosing devices, and joining the jobs of launchers, on a host with simulated GPUs."""

import contextlib
import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fshard
from fshard.distributed.job import environment

from support import pool, simulator
from support.oracle import refused
from support.pool import long, on, slow
from support.training import FSHARD, ROOT, TINY, finish, on_pool, parse, rows_of, started
from support.waiting import reserved_port

BRIEF = [*TINY, "--steps", 3]


def gpus(count):
    pool.need_simulator()
    return simulator.environment(count)


@on("sim 2")
def test_ranks_that_would_share_a_gpu_are_refused_or_sent_to_the_cpu(mesh):
    with refused("Ranks 0 and 1 would share one GPU", "LOCAL_RANK"):
        fshard.make_mesh(device="cuda:0")
    with mock.patch.dict(os.environ, LOCAL_RANK="0"), refused("would share one GPU"):
        fshard.make_mesh()
    with refused('"cuda:99"', "9 GPUs are visible"):
        fshard.make_mesh(device="cuda:99")
    with mock.patch.object(torch.cuda, "device_count", lambda: 1):
        with refused("would share one GPU", "has 2 ranks", "sees 1"):
            fshard.make_mesh(device="cuda")
        with pytest.warns(UserWarning, match="using the CPU on a host with GPUs.*sees 1"):
            crowded = fshard.make_mesh()
        assert fshard.psum(1, crowded).device == crowded.device == torch.device("cpu")
        with mock.patch.dict(os.environ, NCCL_HOSTID=str(mesh.rank)):
            assert fshard.psum(1, fshard.make_mesh()).device == torch.device("cuda:0")
    with (
        mock.patch.object(dist, "get_backend_config", lambda: "cpu:gloo"),
        pytest.warns(UserWarning, match="no NCCL backend"),
    ):
        assert fshard.make_mesh().device.type == "cpu"
    with (
        mock.patch.object(torch.cuda, "is_available", lambda: mesh.rank == 0),
        refused("on cuda on rank 0", "on cpu on rank 1"),
    ):
        fshard.make_mesh()


@pytest.mark.parametrize(
    ("count", "flags", "ranks"), [(0, [], 2), (1, [], 1), (8, [], 8), (8, ["--device=cpu"], 2)]
)
def test_fshard_train_takes_one_rank_for_each_gpu(count, flags, ranks):
    with mock.patch.object(torch.cuda, "device_count", lambda: count):
        assert parse(*flags).ranks == ranks
        assert parse(*flags, "--ranks=3").ranks == 3


@pytest.mark.slow
def test_the_readmes_example_has_the_cpus_losses_on_two_gpus(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    # Each type of device draws its own numbers.
    same = code.replace("8, device=mesh.device)", "8).to(mesh.device)")
    (tmp_path / "example.py").write_text(
        same.replace("value.item()", "(value.item(), value.is_cuda)")
    )
    results = []
    for variables in ({}, gpus(2)):
        with started(sys.executable, tmp_path / "example.py", **variables) as process:
            status, output = finish(process)
        assert status == 0, output
        results.append(eval(output)[0])
    assert results[1] == (pytest.approx(results[0][0], rel=1e-3), True) and not results[0][1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "flags", "status", "words"),
    [
        (3, ["--timeout=90"], 0, ["3 on cuda"]),
        long(3, ["--device=cpu"], 0, ["2 on cpu"]),
        (1, ["--ranks=2"], 0, ["2 on cpu", "using the CPU on a host with GPUs"]),
        (1, ["--ranks=2", "--device=cuda"], 1, ["fshard: Ranks 0 and 1 would share one GPU"]),
        (0, ["--device=cuda"], 1, ["fshard: The device", "0 GPUs are visible"]),
    ],
)
def test_the_command_on_a_host_with_gpus(count, flags, status, words):
    with started(*FSHARD, "train", *BRIEF, *flags, **gpus(count)) as process:
        code, output = finish(process)
    assert code == status and all(word in output for word in words), output
    assert ("using the CPU" in output) == (len(words) == 2 and not status)


@pytest.mark.slow
def test_tasks_of_srun_that_each_see_one_gpu_train_together(tmp_path):
    job = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    words = [*FSHARD, "train", *BRIEF, "--metrics", tmp_path / "srun"]
    with reserved_port() as port, contextlib.ExitStack() as stack:
        tasks = []
        for rank in "01":
            own = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES"), rank)
            variables = gpus(2) | job | own | {"MASTER_PORT": str(port)}
            tasks.append(stack.enter_context(started(*words, **variables)))
        (status, output), other = map(finish, tasks)
    assert status == 0 and other == (0, "") and "2 on cuda" in output, (output, other)
    losses = [row["loss"] for row in rows_of(tmp_path / "srun")]
    assert losses == pytest.approx(on_pool(2, tmp_path / "pool", *BRIEF).losses, rel=1e-6)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("PROCID=3 NTASKS=4", (3, 4, "srun")),
        ("PROCID=1 NTASKS=8 STEP_NUM_TASKS=2 STEP_ID=0 ENVIRONMENT=BATCH", (1, 2, "srun")),
        ("PROCID=0 NTASKS=8 ENVIRONMENT=BATCH", None),
        ("PROCID=0 NTASKS=8 STEP_ID=4294967290 PTY_PORT=1", None),
        ("PROCID=3 STEP_NUM_TASKS=8 STEP_ID=1 PTY_PORT=1", (3, 8, "srun")),
        ("PROCID=0 NTASKS=8 STEP_NUM_TASKS=1 STEP_ID=0", None),
        ("PROCID=1 NTASKS=2 RANK=9 WORLD_SIZE=16 MASTER_ADDR=a", (9, 16, "torchrun")),
    ],
)
def test_only_the_tasks_of_a_step_join_a_slurm_job(variables, expected):
    pairs = (word.split("=") for word in variables.split())
    others = ("ENVIRONMENT", "RANK", "WORLD_SIZE", "MASTER_ADDR")
    env = {name if name in others else f"SLURM_{name}": value for name, value in pairs}
    with mock.patch.dict(os.environ, env, clear=True):
        assert environment.current_task() == expected


# Without torch, it starts at once.
WHICH_TASK = """
import os, runpy, sys, types
sys.modules["fshard.utils.errors"] = types.SimpleNamespace(FshardError=Exception)
print(runpy.run_path(sys.argv[1])["current_task"]() is not None)
"""


@pytest.mark.parametrize(
    ("task", "terminal", "joins"),
    [
        ("exec {}", False, True),  # Typed in a shell of --pty: srun -n8 python train.py
        ("{}; true", False, True),  # There too: srun -n8 train.sh
        ("exec {}", True, True),  # srun -n8 --pty python train.py
        ("{} < /dev/null; true", True, False),  # Typed in srun -n8 --pty bash: python train.py
        ("(setsid -w {} < /dev/null); true", True, False),  # A notebook's kernel there
    ],
)
def test_task_zero_tells_an_interactive_shell_from_a_step_that_was_typed_in_one(
    task, terminal, joins
):
    job = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_ID": "0"}
    script = "export SLURM_TASK_PID=$$; " + task.format('"$@"')
    python = [sys.executable, "-c", WHICH_TASK, environment.__file__]
    ours, theirs = os.openpty()
    with open(ours), open(theirs):
        answer = subprocess.check_output(
            ["setsid", "-wc" if terminal else "-w", "sh", "-c", script, "sh", *python],
            stdin=theirs if terminal else subprocess.DEVNULL,
            env=os.environ | job | {"SLURM_PTY_PORT": "40000"},
            text=True,
        )
    assert answer == f"{joins}\n"


LISTENING = """
import fshard, psutil
mesh = fshard.make_mesh(device="cpu")
listeners = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
print("found", fshard.psum(1, mesh).item(), *listeners)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_PROCID={0} SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=1 SLURM_STEP_NODELIST=localhost",
        slow("SLURM_PROCID={0} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NODELIST=127.0.0.[1-2]"),
        slow("RANK={0} WORLD_SIZE=2 MASTER_ADDR=localhost"),
    ],
)
def test_a_job_listens_only_where_its_ranks_meet(variables):
    with reserved_port() as port, contextlib.ExitStack() as stack:
        shared = [f"MASTER_PORT={port}", "setsid", "-w", sys.executable]
        commands = (["env", *variables.format(n).split(), *shared, "-c", LISTENING] for n in "01")
        tasks = [stack.enter_context(started(*words)) for words in commands]
        for status, output in map(finish, tasks):
            assert status == 0 and output.endswith("found 2 127.0.0.1\n"), output


def test_a_step_on_one_host_keeps_to_loopback():
    variables = {"SLURM_STEP_NODELIST": "gpu08", "MASTER_ADDR": "gpu08", "MASTER_PORT": "7"}
    with mock.patch.dict(os.environ, variables | {"NCCL_SOCKET_IFNAME": "ib0"}, clear=True):
        assert environment.store_url(environment.Task(1, 2, "srun")) == "tcp://127.0.0.1:7"
        assert environment.store_url(environment.Task(1, 2, "torchrun")) == "tcp://gpu08:7"
        environment.keep_to_loopback(insist=False)
        assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]) == ("lo", "ib0")


def test_a_step_meets_on_its_first_node_at_a_port_of_its_own():
    def url(**variables):
        with mock.patch.dict(os.environ, variables, clear=True):
            return environment.store_url(environment.Task(1, 2, "srun"))

    lists = {"gpu[08-11,15],cpu1": "gpu08", "a,b[1-2]": "a", "r[2,4]n[01-16]": "r2n01"}
    for nodes, first in lists.items():
        assert url(SLURM_STEP_NODELIST=nodes, MASTER_PORT="7") == f"tcp://{first}:7"
    steps = [{"SLURM_JOB_ID": job, "SLURM_STEP_ID": step} for job in "12" for step in "01"]
    assert len({url(MASTER_ADDR="a", **step) for step in steps}) == 4
    with refused("task 1 of 2", "MASTER_ADDR"):
        url()


@pytest.mark.slow
def test_importing_needs_no_fcntl(tmp_path):
    code = "import sys, torch; sys.modules['fcntl'] = None; import fshard; fshard.save('x', [1])"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert "FshardError: save locks and syncs a directory" in done.stderr
