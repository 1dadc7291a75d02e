"""One rank raises, is interrupted or is killed at a random point of a step or a background save."""

import contextlib
import itertools
import json
import os
import random
import signal
import sys
import time
from unittest import mock

import pytest
import torch

import fshard
from fshard.checkpoint import atomic_io
from fshard.distributed.agreement.consistency import announce_end
from fshard.utils import dispatch

from support import pool
from support.oracle import eager, lazy
from support.pool import slow

WAYS = ["donating", "donating", "jit", "eager", "lazy"]
FAULTS = ["raise", "interrupt", "kill"]
"""These strike at an operator or a write that the seed picks. A "signal" comes by the clock."""


def strike(fault, folder):
    (folder / "struck").touch()
    if fault == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    raise MemoryError("injected") if fault == "raise" else KeyboardInterrupt


@contextlib.contextmanager
def each_operation(act, in_save):
    """Calls `act` before each operator of this thread, or each write of a checkpoint."""

    def before(real):
        return lambda *args: (act(), real(*args))[1]

    if in_save:
        methods = {name: getattr(atomic_io.AtomicFile, name) for name in ("write", "commit")}
        with mock.patch.multiple(
            atomic_io.AtomicFile, **{k: before(f) for k, f in methods.items()}
        ):
            yield
    else:
        with dispatch.intercept(lambda op, args, kwargs: (act(), op(*args, **kwargs))[1]):
            yield


def trial(mesh, fault, seed, folder):
    """After n steps every weight is n, and every momentum -1."""
    pick = random.Random(seed)
    victim, in_save = pick.randrange(mesh.size), pick.random() < 0.3
    way, when = pick.choice(WAYS), pick.random()
    sgd = fshard.optim.sgd(1.0, momentum=0.5, dampening=0.5)
    fsdp = lazy if way == "lazy" else fshard.fsdp
    options = {"donate": (0, 1) * (way == "donating"), "schedule": fshard.Schedule(bucket_bytes=0)}
    gradient = fshard.value_and_grad(fsdp(lambda ws: -sum(w.sum() for w in ws)))
    mode = eager if way in ("eager", "lazy") else fshard.jit
    step = mode(lambda p, m: sgd.step(p, gradient(p)[1], m), **options)
    p = fshard.shard([torch.zeros(6, 5) for _ in range(4)], mesh)
    states = [step(p, sgd.init(p))]

    def advance():
        pending = fshard.save(folder / "run", states[0][0], background=True)
        with contextlib.nullcontext() if in_save else watching():
            states[0] = step(*states[0])
        pending.wait()

    def watching():
        return each_operation(act, in_save)

    def act():
        if next(counter) == target and mesh.rank == victim:
            strike(fault, folder)

    def strike_again(_):
        (folder / "struck").unlink(missing_ok=True)
        signal.setitimer(signal.ITIMER_REAL, 0.001)

    def round_of_work():
        with watching() if in_save else contextlib.nullcontext():
            advance()

    for _ in range(2):
        counter, target, began = itertools.count(), None, time.perf_counter()
        round_of_work()
    counter, target = itertools.count(), None if fault == "signal" else int(when * next(counter))
    before = signal.signal(signal.SIGALRM, lambda *_: strike(fault, folder))
    report = {"way": way, "in_save": in_save, "error": None, "refusal": None}
    try:
        # Python drops an interrupt that comes within a finalizer. A user would press Ctrl-C again.
        with mock.patch.object(sys, "unraisablehook", strike_again):
            if fault == "signal" and mesh.rank == victim:
                signal.setitimer(signal.ITIMER_REAL, when * (time.perf_counter() - began) + 1e-6)
            round_of_work()
            target = None
            while not fshard.psum((folder / "struck").exists(), mesh):
                pass
    except BaseException as error:
        report["error"] = f"{type(error).__name__}: {error}"
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)
    try:
        fshard.save(folder / "run", states[0][0])
        report["held"] = states[0][0][0].local.unique().tolist()
    except (Exception, KeyboardInterrupt) as error:
        report["refusal"] = f"{type(error).__name__}: {error}"
    announce_end(mesh)
    (folder / f"{mesh.rank}.json").write_text(json.dumps(report))


def survive(world, fault, seed, folder):
    """Checks one trial, and tells whether the ranks could save afterwards.

    A rank that hears nothing of the fault waits out the mesh's timeout, which fails the run.
    """
    folder.mkdir()
    killed = fault == "kill"
    with pool.expecting_a_death() if killed else contextlib.nullcontext():
        pool.run(world, trial, fault, seed, folder)
    reports = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    story = world, fault, seed, reports
    assert len(reports) == pool.World.parse(world).size - killed, story

    like = fshard.shard([torch.zeros(6, 5) for _ in range(4)], fshard.make_mesh(device="cpu"))
    stored = torch.stack(fshard.gather(fshard.load(folder / "run", like))).unique().tolist()
    assert stored in ([2], [3], [4]), story
    for report in reports:
        assert report["error"], story
        assert report["refusal"] or report["held"] == stored, story
        # Without jit, the optimizer's step is the user's own code, where fshard cannot see a fault.
        is_seen = report["in_save"] or report["way"] in ("donating", "jit")
        if is_seen and fault in ("raise", "interrupt"):
            assert "injected" in report["error"] or "Interrupt" in report["error"], story
            used_up = report["way"] == "donating" and "donated" in str(report["refusal"])
            assert used_up or not report["refusal"], story
    return not any(report["refusal"] for report in reports)


def survive_all(worlds, faults, seeds, tmp_path):
    """Each seed takes the next pair of a world and a fault."""
    saved, pairs = [], itertools.cycle(itertools.product(worlds, faults))
    for seed, (world, fault) in zip(seeds, pairs, strict=False):
        could_save = survive(world, fault, seed, tmp_path / str(seed))
        if fault != "kill":
            saved.append(could_save)
    assert sum(saved) > len(saved) / 2


def test_a_few_faults(tmp_path):
    survive_all([2], FAULTS, range(3), tmp_path)


@pytest.mark.parametrize(
    ("world", "faults"),
    [
        *(slow(world, FAULTS) for world in (2, "sockets 3", "2x2")),
        *(slow(world, ["raise"]) for world in ("sim 2", "sim 3")),
    ],
)
def test_more_faults(world, faults, tmp_path):
    survive_all([world], faults, range(10, 16), tmp_path)


@pytest.mark.long
def test_200_faults_and_real_signals(tmp_path):
    survive_all([2, "sockets 3", "2x2"], [*FAULTS, "signal"], range(100, 300), tmp_path)


@pytest.mark.long
def test_40_errors_on_simulated_gpus(tmp_path):
    survive_all(["sim 2", "sim 3"], ["raise"], range(400, 560, 4), tmp_path)
