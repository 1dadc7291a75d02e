"""`launch` on processes of its own. The functions live here so that the ranks can import them."""

import concurrent.futures
import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import fshard

from support.oracle import refused
from support.pool import long, slow
from support.training import TORCHRUN, command
from support.waiting import until


def report(mesh, offset):
    sockets = psutil.Process().net_connections()
    listening = {c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN}
    part = fshard.shard(torch.arange(4.0), mesh)
    return fshard.psum(mesh.rank + offset, mesh["shard"]).item(), part, listening


@pytest.mark.slow
def test_two_jobs_run_at_once_on_loopback_and_return_results_by_rank():
    with concurrent.futures.ThreadPoolExecutor() as threads:
        plain = threads.submit(fshard.launch, report, 10, ranks=2)
        copies = threads.submit(fshard.launch, report, 20, axes={"replicate": 2, "shard": 1})
    assert [(total, part.local.tolist()) for total, part, _ in plain.result()] == [
        (21, [0, 1]),
        (21, [2, 3]),
    ]
    assert [total for total, *_ in copies.result()] == [20, 21]
    addresses = set().union(*(found for *_, found in plain.result() + copies.result()))
    assert addresses and addresses <= {"127.0.0.1", "::1"}


def misbehave(mesh, how, folder):
    Path(folder, str(os.getpid())).touch()
    fshard.psum(1, mesh)
    if mesh.rank == 1:
        if how == "raise":
            raise ValueError("the second rank's own words")
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if how == "return":
            return
    fshard.psum(1, mesh)


def survivors(folder):
    pids = [int(name) for name in os.listdir(folder)]
    assert len(pids) == 2
    return [pid for pid in pids if psutil.pid_exists(pid) and not is_zombie(pid)]


def is_zombie(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("raise", ["Rank 1 raised", "Traceback", "in misbehave", "own words"]),
        slow("kill", ["Rank 1 was killed by SIGKILL"]),
        slow("return", ["Rank 1 has returned"]),
    ],
)
def test_a_rank_that_fails_is_named_and_the_others_are_ended(how, words, tmp_path):
    with refused(*words):
        fshard.launch(misbehave, how, tmp_path, ranks=2)
    assert not survivors(tmp_path)


@contextlib.contextmanager
def launching(function, *args, stderr=subprocess.DEVNULL, **options):
    """A process, in a group of its own, that launches `function` on two ranks."""
    call = f"fshard.launch({function.__name__}, *{tuple(map(str, args))}, ranks=2, **{options})"
    launcher = subprocess.Popen(
        [sys.executable, "-c", f"from test_launch import *; {call}"],
        cwd=Path(__file__).parent,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stderr=stderr,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        process_group=0,
    )
    try:
        yield launcher
    finally:
        launcher.kill()


def saving_at_last(mesh, ending, folder):
    """With shards on disk, it waits for Ctrl-C. Each rank leaves a file at each stage."""
    params = fshard.to_disk(fshard.shard(torch.arange(4.0), mesh), f"{folder}/shards")
    Path(folder, "pids").mkdir(exist_ok=True)
    fshard.psum(1, mesh)
    try:
        Path(folder, "pids", str(os.getpid())).touch()
        while ending == "save while busy":
            fshard.psum(1, mesh)
        if ending == "raise" and mesh.rank == 1:
            until(lambda: len(os.listdir(f"{folder}/pids")) == 2)
            raise ValueError("a bug")
        time.sleep(300)
    finally:
        Path(folder, f"unwound{mesh.rank}").touch()
        if "save" in ending and (mesh.rank == 0 or "alone" not in ending):
            fshard.save(f"{folder}/checkpoint", params)
        if ending == "hang":
            time.sleep(300)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("send", "ending"),
    [(os.killpg, "save while busy"), slow(os.kill, "save"), long(os.killpg, "save alone")],
)
def test_ctrl_c_lets_every_rank_finish_its_finally(send, ending, tmp_path):
    with launching(saving_at_last, ending, tmp_path) as launcher:
        until(lambda: len(list(tmp_path.glob("pids/*"))) == 2)
        send(launcher.pid, signal.SIGINT)
        assert launcher.wait(120) == -signal.SIGINT
    assert not survivors(tmp_path / "pids") and len(list(tmp_path.glob("unwound*"))) == 2
    if ending != "save alone":
        assert fshard.load(tmp_path / "checkpoint", torch.empty(4)).tolist() == [0, 1, 2, 3]


def interrupted_in_a_finalizer(mesh, then, folder):
    """Python drops what a finalizer raises. Rank 0's lasts until Ctrl-C, and another one fails."""

    class Lasting:
        def __del__(self):
            Path(folder, "finalizing").touch()
            until(lambda: False)

    class Failing:
        def __del__(self):
            raise ValueError("a finalizer's own bug")

    try:
        fshard.psum(1, mesh)
        if mesh.rank == 0:
            Failing(), Lasting()
        while then == "compute" and mesh.rank == 0:
            pass
        fshard.psum(1, mesh)
    except (KeyboardInterrupt, fshard.PeerError) as error:
        time.sleep(0.1)  # A second interrupt would come here.
        Path(folder, f"{type(error).__name__} on {mesh.rank}").touch()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "then"), [(True, "compute"), (False, "compute"), (False, "wait")]
)
def test_ctrl_c_that_lands_in_a_finalizer_is_not_lost(processes, then, tmp_path):
    options = {"processes": processes, "stderr": subprocess.PIPE}
    with launching(interrupted_in_a_finalizer, then, tmp_path, **options) as launcher:
        until((tmp_path / "finalizing").exists)
        launcher.send_signal(signal.SIGINT)
        errors = launcher.communicate(timeout=120)[1].decode()
    assert launcher.returncode == 0 and (tmp_path / "KeyboardInterrupt on 0").exists(), errors
    assert "a finalizer's own bug" in errors and "KeyboardInterrupt" not in errors


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGINT, slow(signal.SIGKILL)])
def test_no_rank_or_shard_outlives_a_second_ctrl_c_or_the_launcher(blow, tmp_path):
    with launching(saving_at_last, "hang", tmp_path) as launcher:
        until(lambda: len(list(tmp_path.glob("pids/*"))) == 2)
        launcher.send_signal(signal.SIGINT)
        until(lambda: len(list(tmp_path.glob("unwound*"))) == 2)
        launcher.send_signal(blow)
        assert launcher.wait(120) == -blow
        until(lambda: not survivors(tmp_path / "pids"))
    assert not os.listdir(tmp_path / "shards")


@pytest.mark.slow
def test_an_error_on_one_rank_lets_the_others_unwind(tmp_path):
    with launching(saving_at_last, "raise", tmp_path) as launcher:
        assert launcher.wait(120) == 1
    assert len(list(tmp_path.glob("unwound*"))) == 2 and not os.listdir(tmp_path / "shards")


ENDING = """
import atexit, psutil
threads = psutil.Process().num_threads
atexit.register(lambda: print(f"left {threads() - before}"))
import fshard, torch
torch.distributed.init_process_group("gloo")
before = threads()
mesh = fshard.make_mesh(device="cpu")
fshard.psum(1, mesh)
print(f"more {threads() > before}")
"""


@pytest.mark.slow
def test_no_thread_of_a_mesh_is_left_to_abort_pythons_shutdown(tmp_path):
    (tmp_path / "job.py").write_text(ENDING)
    status, output = command(*TORCHRUN, "--standalone", "--nproc-per-node", 2, tmp_path / "job.py")
    assert status == 0 and output.count("more True") == output.count("left 0") == 2, output


def test_what_cannot_be_launched_is_refused_before_any_process_starts():
    with refused("needs 4 ranks", "has 3"):
        fshard.launch(report, ranks=3, axes={"replicate": 2, "shard": 2})
    with refused("ranks is 0"):
        fshard.launch(report, ranks=0)
    lock = threading.Lock()
    with refused("cannot pickle", "lock", "within the function"):
        fshard.launch(lambda mesh: lock, ranks=2)


def test_with_no_job_a_mesh_is_a_world_of_one():
    mesh = fshard.make_mesh(device="cpu")
    assert (mesh.rank, mesh.size, mesh.device.type) == (0, 1, "cpu")
    assert fshard.gather(fshard.shard(torch.ones(3), mesh)).tolist() == [1, 1, 1]
