"""One rank raises, is interrupted or is killed at a random point of a step or a background save."""

import contextlib
import itertools
import json
import os
import random
import signal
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

MOST_SECONDS = 10
FAULTS = ["raise", "interrupt", "signal", "kill"]


def strike(fault, folder):
    (folder / "struck").write_text(str(time.time()))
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


def trial(mesh, seed, folder):
    """After n steps every weight is n, and every momentum -1."""
    pick = random.Random(seed)
    fault, victim, in_save = FAULTS[seed % 4], pick.randrange(mesh.size), pick.random() < 0.3
    way, when = pick.choice(["donating", "donating", "jit", "eager", "lazy"]), pick.random()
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

    def round_of_work():
        with watching() if in_save else contextlib.nullcontext():
            advance()

    for _ in range(2):
        counter, target, began = itertools.count(), None, time.perf_counter()
        round_of_work()
    counter, target = itertools.count(), None if fault == "signal" else int(when * next(counter))
    before, errors = signal.signal(signal.SIGALRM, lambda *_: strike(fault, folder)), []
    try:
        if fault == "signal" and mesh.rank == victim:
            signal.setitimer(signal.ITIMER_REAL, when * (time.perf_counter() - began) + 1e-6)
        round_of_work()
        target = None
        for _ in range(1000):  # Until the signal has come.
            if fshard.psum((folder / "struck").exists(), mesh):
                break
    except BaseException as error:
        errors.append(f"{type(error).__name__}: {error}")
    raised = time.time()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, before)
    with contextlib.suppress(Exception, KeyboardInterrupt):
        fshard.save(folder / "run", states[0][0])
        errors.append("saved")
    announce_end(mesh)
    exact = fault in ("raise", "interrupt") and (in_save or mode is not eager)
    report = {"raised": raised, "ended": time.time(), "errors": errors, "exact": exact}
    (folder / f"{mesh.rank}.json").write_text(json.dumps(report))


def survive(seeds, worlds, tmp_path):
    alone, longest, saved = fshard.make_mesh(device="cpu"), 0, 0
    for seed in seeds:
        (folder := tmp_path / str(seed)).mkdir()
        world, killed = worlds[seed // 4 % len(worlds)], FAULTS[seed % 4] == "kill"
        death = pytest.raises(pytest.fail.Exception, match="died")
        with mock.patch.multiple(pool, GRACE=20, PATIENCE=60):  # noqa: SIM117
            with death if killed else contextlib.nullcontext():
                pool.run(world, trial, seed, folder)
        reports = [json.loads(path.read_text()) for path in folder.glob("*.json")]
        assert len(reports) == {"2x2": 4}.get(world, int(str(world)[-1])) - killed, seed
        struck = float((folder / "struck").read_text())
        longest = max(longest, *(report["ended"] - struck for report in reports))
        assert longest < MOST_SECONDS, (seed, reports)
        for report in reports:
            assert set(report["errors"]) - {"saved"}, (seed, reports)
            cause = report["errors"][0]
            assert not report["exact"] or "injected" in cause or "Interrupt" in cause, (
                seed,
                reports,
            )
        saved += "saved" in reports[0]["errors"]
        like = fshard.shard([torch.zeros(6, 5) for _ in range(4)], alone)
        weights = torch.stack(fshard.gather(fshard.load(folder / "run", like)))
        assert weights.unique().tolist() in ([2], [3], [4]), seed
    print(f"The longest wait was {longest:.1f} s, and {saved} trials could save afterwards.")


def test_a_few_faults(tmp_path):
    survive(range(8), [2, 3], tmp_path)


@pytest.mark.slow
def test_200_faults(tmp_path):
    survive(range(100, 300), [2, 3, "2x2"], tmp_path)


@pytest.mark.slow
def test_errors_on_simulated_gpus(tmp_path):
    survive(range(400, 560, 4), ["sim 2", "sim 3"], tmp_path)
