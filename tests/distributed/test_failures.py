"""A failure on one rank reaches all, and leaves the mesh usable and no false checkpoint."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import signal
import sys
import threading
import time
from unittest import mock

import optree
import psutil
import pytest
import torch

import fshard
from fshard.core.context import effect, grad_context, recorder
from fshard.distributed.transport import c10d
from fshard.plan import call as call_module

from support import pool
from support.oracle import autograd, close, eager, lazy, randn, refused
from support.pool import on, on_both, slow, slow_except
from support.waiting import until

UNBUCKETED = fshard.Schedule(bucket_bytes=0)
WAYS = {
    "donating": (lambda f: fshard.jit(f, donate=(0, 1), schedule=UNBUCKETED), fshard.fsdp),
    "jit": (lambda f: fshard.jit(f, schedule=UNBUCKETED), fshard.fsdp),
    "eager": (eager, fshard.fsdp),
    "lazy": (eager, lazy),
}


def loss(params, ids, labels):
    x = params["rows"].index_select(0, ids)
    for w in params["layers"]:
        x = (x @ w).tanh()
    return x.index_select(1, labels).square().mean()


def model():
    return {"rows": randn(9, 6, seed=0), "layers": [randn(6, 6, seed=i) / 2 for i in range(1, 5)]}


@pytest.mark.parametrize("way", WAYS)
@on_both(2, slow("sockets 3"), slow("2x2"))
def test_a_loop_can_skip_a_batch_that_is_bad_on_one_rank(mesh, way, tmp_path):
    (mode, fsdp), sgd = WAYS[way], fshard.optim.sgd(0.1)
    step = mode(lambda p, m, *batch: sgd.step(p, fshard.grad(fsdp(loss))(p, *batch), m))
    p, expected = fshard.shard(model(), mesh), model()
    state, good = (p, sgd.init(p)), torch.tensor([1], device=mesh.device)
    for victim, batch in [(1, (good + 99, good)), (0, (good, good + 99))]:
        error = (IndexError, RuntimeError) if mesh.rank == victim else fshard.PeerError
        with pytest.raises(error, match=r"out of" if mesh.rank == victim else f"{victim} .*out of"):
            step(*state, *(batch if mesh.rank == victim else (good, good)))
        fshard.save(tmp_path, state)
        close(fshard.load(tmp_path, state)[0], expected)
        state = step(*state, good, good)
        grads = autograd(lambda p: loss(p, good, good), expected)[1]
        expected = optree.tree_map(lambda w, g: w - 0.1 * g, expected, grads)
    close(state[0], expected)


@contextlib.contextmanager
def out_of_memory(mesh, victim, at):
    """The victim cannot pack its collective number `at`. Gives a count of those that it tried."""
    calls, real = itertools.count(), c10d.start

    def start(comm, xs):
        if next(calls) == at and mesh.rank == victim:
            raise torch.OutOfMemoryError("no room to pack")
        return real(comm, xs)

    with mock.patch.object(c10d, "start", start):
        yield calls


@pytest.mark.parametrize("way", slow_except(WAYS, "jit"))
@on("sim 2", slow("sim 2x2"))
def test_running_out_of_memory_in_any_collective_leaves_the_gpus_in_step(mesh, way):
    mode, fsdp = WAYS[way]
    if way == "lazy":
        fsdp = functools.partial(fshard.fsdp, lazy=UNBUCKETED)
    gradient = mode(lambda _, __, p, ids: fshard.grad(fsdp(loss))(p, ids, ids))
    p, ids = fshard.shard(model(), mesh), torch.tensor([1], device=mesh.device)
    expected = autograd(lambda p: loss(p, ids, ids), model())[1]
    for _ in range(2):
        with out_of_memory(mesh, None, None) as calls:
            gradient((), (), p, ids)
    count = next(calls)
    assert count > 1
    for at in range(count):
        with pytest.raises(Exception, match="no room"), out_of_memory(mesh, at % mesh.size, at):
            gradient((), (), p, ids)
        close(gradient((), (), p, ids), expected)


@on("sim 2")
def test_running_out_of_memory_before_a_plans_first_step_leaves_the_gpus_in_step(mesh):
    step = fshard.jit(lambda p: fshard.grad(fshard.fsdp(lambda w: w.square().sum()))(p), donate=0)
    p = fshard.shard(torch.ones(4), mesh)
    alias = fshard.tree.map(torch.detach, p)  # So the call works on a copy.
    full = torch.OutOfMemoryError("no room to copy") if mesh.rank else None
    copy = mock.patch.object(call_module, "_copy", side_effect=full, wraps=call_module._copy)
    with pytest.raises(Exception, match="no room"), copy:
        step(p)
    close(step(alias), torch.full((4,), 2.0))


@on("sim 2")
def test_a_lazy_call_that_ran_out_of_memory_fails_even_if_the_function_goes_on(mesh):
    def careless(p):
        with contextlib.suppress(torch.OutOfMemoryError):
            p.sum()
        return p.sum()

    with refused("no room"), out_of_memory(mesh, 1, 0):
        lazy(careless)(fshard.shard(torch.ones(4), mesh))


def failing(rank):
    def check(_):
        if rank == 1:
            raise ValueError("too late")

    return check


@on_both(2, quick=2)
def test_state_that_a_failure_has_left_uneven_is_never_saved(mesh, tmp_path):
    def new():
        return fshard.shard(torch.zeros(4), mesh)

    def step(p):
        return fshard.tree.map(torch.sub, p, fshard.grad(fshard.fsdp(torch.sum))(p))

    def in_place(p):
        p.local.sub_(fshard.grad(fshard.fsdp(torch.sum))(p).local)
        effect(failing(mesh.rank), p.local)

    fshard.save(tmp_path, first := new())
    for mode in (eager, fshard.jit):
        steps = [mode(step)(first)]
        steps.append(mode(step)(steps[0]))
        for kept in (
            steps[mesh.rank],
            fshard.to_host(fshard.tree.map(torch.neg, steps[mesh.rank])),
        ):
            with refused("different steps", "earlier checkpoint is kept"):
                fshard.save(tmp_path, kept)

    donated, closed = new(), new()
    calls = lambda: fshard.jit(in_place, donate=0)(donated), fshard.jit(lambda: in_place(closed))
    for call, p in zip(calls, (donated, closed), strict=True):
        with pytest.raises(Exception, match="too late"):
            call()
        with refused("donated|failed while it was writing"):
            fshard.save(tmp_path, p)
    close(fshard.load(tmp_path, first), torch.zeros(4))

    p = steps[1]  # One rank may edit its own shard.
    fshard.save(tmp_path, fshard.from_local(p.local * 2, p) if mesh.rank else p)


@on(2, slow("sockets 3"))
def test_a_wait_for_a_busy_rank_can_be_interrupted(mesh, tmp_path):
    def busy(_):
        if mesh.rank == 0:
            until((tmp_path / "left").exists)
        if mesh.rank == 1:
            signal.setitimer(signal.ITIMER_REAL, 0.1)

    p, before = (
        fshard.shard(model(), mesh),
        signal.signal(signal.SIGALRM, signal.default_int_handler),
    )
    for collective in (fshard.gather, lambda p: fshard.psum(p.local.sum(), mesh)):
        step = fshard.jit(lambda p, f=collective: (effect(busy, p.local), f(p)))
        if mesh.rank == 1:
            with pytest.raises(KeyboardInterrupt):
                step(p["rows"])
            (tmp_path / "left").touch()
        else:
            with pytest.raises(fshard.PeerError, match="Rank 1 failed: KeyboardInterrupt"):
                step(p["rows"])
        fshard.save(tmp_path / "saved", p)
        close(fshard.load(tmp_path / "saved", p), model())
        if mesh.rank == 0:
            (tmp_path / "left").unlink()
    signal.signal(signal.SIGALRM, before)


@on_both(2)
def test_an_error_that_is_raised_twice_is_reported_twice(mesh):
    def bad(w):
        if mesh.rank:
            raise error
        return w.sum()

    p, error = fshard.shard(torch.ones(2), mesh), ValueError("again")
    for _ in range(2):
        with pytest.raises((ValueError, fshard.PeerError), match="again"):
            fshard.grad(fshard.fsdp(bad))(p)


@on_both(2)
def test_a_second_thread_is_refused_at_once(mesh, tmp_path):
    p, errors = fshard.shard(torch.ones(2), mesh), []

    def save():
        with refused("Two threads", "background=True") as caught:
            fshard.save(tmp_path, p)
        errors.append(caught)

    def meanwhile(_):
        (thread := threading.Thread(target=save)).start()
        thread.join()

    close(fshard.jit(lambda p: (effect(meanwhile, p.local), fshard.gather(p))[1])(p), torch.ones(2))
    assert len(errors) == 1


def die_with_a_child(mesh, folder):
    p = fshard.shard(torch.ones(4), mesh)
    fshard.psum(1, mesh)
    if mesh.rank == 1:
        if not (child := os.fork()):
            time.sleep(pool.PATIENCE / 4)
            os._exit(0)
        (folder / "child").write_text(str(child))
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(fshard.PeerError, match="Rank 1 has ended"):
        fshard.gather(p)
    child = int((folder / "child").read_text())
    (folder / str(mesh.rank)).write_text(psutil.Process(child).status())
    if mesh.rank == 0:
        until(lambda: mesh.size == 2 or (folder / "2").exists())
        os.kill(child, signal.SIGKILL)


@pytest.mark.parametrize("world", [2, slow("sockets 3")])
def test_a_forked_child_does_not_hide_a_death(world, tmp_path):
    with pool.expecting_a_death():
        pool.run(world, die_with_a_child, tmp_path)
    assert (tmp_path / "0").read_text() in ("sleeping", "disk-sleep", "running")


@on_both(4)
def test_meshes_that_are_dropped_leave_nothing_open(mesh):
    counts = []
    for _ in range(6):
        fshard.psum(1, fshard.make_mesh(device=mesh.device, timeout=float("inf")))
        counts.append((psutil.Process().num_fds(), psutil.Process().num_threads()))
    assert counts[-1][0] <= counts[2][0]
    until(lambda: psutil.Process().num_threads() <= counts[2][1] + 2)  # They end in their own time.


def start_method(mesh):
    return multiprocessing.get_start_method()


@pytest.mark.slow
def test_launch_leaves_the_start_method_of_data_loaders_alone():
    assert fshard.launch(start_method) == [multiprocessing.get_start_method()]


@pytest.mark.parametrize("way", ["eager", "lazy", "jit"])
@on_both(2)
def test_an_interrupt_leaves_no_context_variable_set(mesh, way):
    """Python raises an interrupt as a call into C returns, even that which sets the variable."""

    def interrupt(frame, event, function):
        sets = event == "c_return" and function.__qualname__ == "ContextVar.set"
        if sets and function.__self__ in scoped and next(calls) == target:
            raise KeyboardInterrupt

    mode, fsdp = WAYS[way]
    gradient = fshard.grad(fsdp(lambda w: fshard.psum(w.square().sum(), mesh)))
    w = fshard.shard(torch.ones(4), mesh)
    scoped = [grad_context, recorder]
    before = [variable.get() for variable in scoped]
    for target in itertools.count():
        calls, step = itertools.count(), mode(gradient)
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            step(w)
        sys.setprofile(None)
        assert [variable.get() for variable in scoped] == before
        if next(calls) <= target:
            break
    assert target >= 3
    close(fshard.gather(mode(gradient)(w)), torch.full((4,), 4.0))
