"""`launch(..., processes=False)`: all ranks in the test's own process."""

import contextlib
import functools
import gc
import io
import random
import signal
import subprocess
import sys
import textwrap
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import fshard
import fshard.testing

from support.oracle import autograd, batches, close, eager, lazy, mlp, mlp_loss, over, refused
from support.pool import on, run, slow


def launch(fn, *args, ranks=3, **options):
    return fshard.launch(fn, *args, ranks=ranks, processes=False, **options)


def meet(mesh):
    fshard.psum(1, mesh)


@pytest.mark.parametrize("how", ["eager", "lazy", "jit"])
@on("threads 1", "threads 5", "threads 2x3", slow("threads 16"))
def test_gradients_are_those_of_one_process(mesh, how):
    weights, xs = mlp(), batches(mesh)
    gradient = fshard.grad(lazy(mlp_loss) if how == "lazy" else fshard.fsdp(mlp_loss))
    step = (fshard.jit if how == "jit" else eager)(gradient)
    close(
        step(fshard.shard(weights, mesh), xs[mesh.rank]), autograd(over(mlp_loss, xs), weights)[1]
    )


def collectives(mesh):
    x = torch.arange(6.0) * (mesh.rank + 1)
    odd = torch.tensor([torch.nan if mesh.rank == 1 else -1.0, -mesh.rank])
    ring = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]
    return [
        *(fshard.psum(x.to(dtype), mesh) for dtype in (torch.bfloat16, torch.int16, torch.cfloat)),
        *(fshard.pmean(x, mesh), fshard.pmax(odd, mesh), fshard.psum(x[:0], mesh)),
        *(fshard.all_gather(x, mesh), fshard.ppermute(x, mesh, ring)),
    ]


@pytest.mark.slow
def test_collectives_give_what_they_give_between_processes():
    torch.testing.assert_close(launch(collectives), run(3, collectives), equal_nan=True)


def test_ranks_run_one_at_a_time_and_the_lowest_goes_first():
    events = []

    def main(mesh):
        events.extend([mesh.rank, mesh.rank])
        return fshard.psum(mesh.rank, mesh).item()

    orders = []
    for _ in range(2):
        assert launch(main, ranks=4) == [6] * 4
        orders.append(events[:])
        events.clear()
    assert orders[0] == orders[1] == [0, 0, 1, 1, 2, 2, 3, 3]


class Mine(Exception):
    pass


@pytest.mark.parametrize("error", [Mine, SystemExit, KeyboardInterrupt, pytest.fail.Exception])
@pytest.mark.parametrize("culprit", [0, 4])
def test_an_exception_keeps_its_type_and_names_its_rank(error, culprit):
    unwound = set()

    def main(mesh):
        try:
            if mesh.rank == culprit:
                raise error("its own words")
            meet(mesh)
        finally:
            unwound.add(mesh.rank)

    with pytest.raises(error, match=f"its own words\nRaised on rank {culprit}"):
        launch(main, ranks=5)
    assert len(unwound) == 5


@pytest.mark.parametrize("how", [eager, fshard.jit])
@on("threads 4", "threads 2x2")
def test_a_failed_step_is_raised_on_all_and_the_mesh_stays_usable(mesh, how):
    params = fshard.shard([torch.ones(10, 4), torch.ones(4)], mesh)
    step = how(fshard.grad(lazy(lambda w, ids: (w[0].index_select(0, ids) @ w[1]).sum())))
    for culprit in range(mesh.size):
        ours = mesh.rank == culprit
        with pytest.raises(IndexError) if ours else refused(f"Rank {culprit} failed: IndexError"):
            step(params, torch.tensor([99 if ours else 1]))
        close(step(params, torch.tensor([1]))[1], torch.ones(4))


def test_a_deadlock_is_an_error_that_says_where_each_rank_waits():
    def main(mesh):
        other = fshard.make_mesh()
        if mesh.rank == 2:
            fshard.psum(1, other)
        fshard.psum(1, mesh)

    line = main.__code__.co_firstlineno
    with refused("Deadlock", f"py:{line + 4}: rank 0, 1.", f"py:{line + 3}: rank 2."):
        launch(main)
    with refused("Rank 1 has returned"):
        launch(lambda mesh: mesh.rank == 1 or meet(mesh))


def draws():
    return torch.rand(()).item(), random.random(), np.random.normal()


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def test_each_rank_has_its_own_generators_which_begin_as_the_callers():
    def main(mesh, meet):
        found = [draws()]
        seed(mesh.rank)
        for _ in range(mesh.rank, 3):
            found.append(draws())
        meet(mesh)
        return [*found, draws()]

    seed(7)
    results, ours = launch(main, meet), draws()
    for rank, result in enumerate(results):
        seed(7)
        assert result == main(types.SimpleNamespace(rank=rank), lambda _: None)
        assert result[0] == ours


def settings():
    return [
        *(torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()),
        *(torch.is_anomaly_enabled(), torch.are_deterministic_algorithms_enabled()),
        *(torch.backends.cuda.flash_sdp_enabled(), torch.is_autocast_enabled("cpu")),
        *(sys.stdout, list(warnings.filters)),
    ]


def test_a_ranks_settings_reach_neither_the_others_nor_the_caller():
    def main(mesh):
        meet(mesh)
        usual = settings()
        with contextlib.ExitStack() as stack:
            if mesh.rank == 1:
                torch.set_grad_enabled(False)
                torch.set_default_dtype(torch.float64)
                torch.set_num_threads(usual[2] + 1)
                torch.set_anomaly_enabled(True)
                torch.set_deterministic_debug_mode("error")
                warnings.simplefilter("ignore", Warning, lineno=7)
                stack.enter_context(sdpa_kernel(SDPBackend.MATH))
                stack.enter_context(torch.autocast("cpu"))
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            meet(mesh)
            meet(mesh)
            changed = [now != then for now, then in zip(settings(), usual, strict=True)]
            meet(mesh)
        return set(changed)

    before = settings()
    assert launch(main) == [{False}, {True}, {False}]
    assert settings() == before


@pytest.mark.parametrize("how", [eager, fshard.jit])
@on("threads 3")
def test_ranks_are_in_forward_mode_at_once_and_keep_their_tangents(mesh, how):
    def f(x):
        return fshard.psum(x * x, mesh) * x

    x, one = torch.tensor(mesh.rank + 1.0), torch.tensor(1.0)
    step = how(lambda x: torch.func.jvp(f, (x,), (one,))[1])
    for _ in range(2):
        assert step(x) == 12 * x + 14
    with forward_ad.dual_level():
        y = forward_ad.make_dual(x, one) ** 2
        meet(mesh)
        assert forward_ad.unpack_dual(y).tangent == 2 * x
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(y).tangent is None


TOTAL = torch.zeros(())


def total():
    return TOTAL.item()


def test_each_rank_changes_its_own_copy_of_arguments_tensors_and_modules():
    model, generator = torch.nn.Linear(1, 1, bias=False), torch.Generator().manual_seed(0)
    sgd, weight = torch.optim.SGD(model.parameters(), 1), model.weight.item()

    def main(mesh, options):
        TOTAL.add_(options.pop("step") * mesh.rank)
        model(torch.tensor([float(mesh.rank)])).backward()
        meet(mesh)
        sgd.step()
        draw = torch.rand((), generator=generator).item()
        meet(mesh)
        return total(), model.weight.item(), draw

    results, first = launch(main, {"step": 2}), torch.rand((), generator=generator).item()
    assert results == [(2 * rank, pytest.approx(weight - rank), first) for rank in range(3)]
    assert (total(), model.weight.item(), model.weight.grad) == (0, weight, None)


def test_computed_tensors_are_copied_and_what_cannot_be_is_shared_or_refused():
    doubled = 2 * torch.ones(2, requires_grad=True)
    guarded = {"lock": threading.Lock(), "x": torch.ones(2)}
    results = launch(lambda mesh, x: (x + doubled + guarded["x"]).tolist(), doubled)
    assert results == [[5, 5]] * 3
    with refused("cannot copy", "lock", "close over it"):
        launch(lambda mesh, _: None, guarded)


def training():
    """A function of a mesh, which closes over a module with buffers and dropout, and its step."""
    torch.manual_seed(0)
    nn, adamw = torch.nn, fshard.optim.adamw(0.1)
    model = nn.Sequential(nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5), nn.Dropout())
    apply, weights, _, buffers = fshard.from_module(model)

    def loss(params, buffers, x):
        y, changed = apply(params, buffers, x)
        return y.square().mean(), buffers | changed

    @functools.partial(fshard.jit, donate=(0, 1))
    def step(params, moments, buffers, x):
        grads, buffers = fshard.grad(fshard.fsdp(loss), has_aux=True)(params, buffers, x)
        return *adamw.step(params, grads, moments), buffers

    def main(mesh):
        torch.manual_seed(mesh.rank)
        state = (params := fshard.shard(weights, mesh)), adamw.init(params), buffers
        for _ in range(3):
            state = step(*state, torch.randn(4, 3))
        return fshard.gather(state[0]), state[2]

    return main


def train(mesh):
    return training()(mesh)


@pytest.mark.slow
def test_a_module_that_ranks_close_over_trains_as_it_does_in_processes():
    torch.testing.assert_close(launch(training(), ranks=2), run(2, train), rtol=0, atol=0)


@on("threads 2")
def test_a_rank_records_cond_while_another_is_in_a_lazy_call(mesh):
    step = fshard.jit(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    x = torch.ones(2)

    def record_on(rank):
        if mesh.rank == rank:
            close(step(x), x.sin(), 1e-6)

    def f(w):
        meet(mesh)
        return w.sum()

    record_on(1)
    for rank in (0, 1):
        lazy(f)(fshard.shard(x, mesh))
        x = torch.ones(3 + rank)
        record_on(rank)


@pytest.mark.parametrize("change", [lambda x: x.detach().add_(1), lambda x: x.sum().backward()])
def test_changing_a_tensor_that_ranks_share_is_refused(change):
    holder = types.SimpleNamespace(x=torch.ones(7, requires_grad=True))
    assert launch(lambda mesh: holder.x.sum().item()) == [7] * 3
    launch(lambda mesh, own: change(own.x), holder)
    with refused(r"shape \(7,\)", "as an argument"):
        launch(lambda mesh: change(holder.x))


def test_ranks_share_no_plans_of_a_function_that_was_made_outside():
    recordings = []

    @fshard.jit
    def step(w):
        return fshard.grad(fshard.fsdp(torch.sum))(w)

    def main(mesh):
        w = fshard.shard(torch.ones(9), mesh)
        plan = step.plan(w)
        close(step(w), torch.ones(9))
        recordings.append(step.plan(w) is plan)

    with warnings.catch_warnings(action="error", category=fshard.FshardWarning):
        launch(main, ranks=6)
    assert recordings == [True] * 6 and not step._plans


@on("threads 2")
def test_a_rank_that_would_wait_while_it_is_recorded_is_refused(mesh):
    with refused("processes=False", "outside jit"):
        fshard.jit(lambda x: x * fshard.make_mesh().size)(torch.ones(2))
    assert fshard.jit(lambda x: fshard.psum(x, mesh))(torch.ones(())) == 2


@on("threads 2")
def test_a_thread_of_the_users_cannot_use_the_mesh(mesh):
    params, refusals = fshard.shard(torch.ones(2), mesh), []

    def use():
        with refused("only by the thread that launch started"):
            fshard.grad(fshard.fsdp(torch.sum))(params)
        refusals.append(True)

    (thread := threading.Thread(target=use)).start()
    thread.join()
    assert refusals and fshard.psum(1, mesh) == 2


def test_a_rank_cannot_use_the_shards_of_another():
    shared = types.SimpleNamespace()

    def main(mesh):
        shared.params = fshard.shard(torch.ones(4), mesh)
        meet(mesh)
        fshard.gather(shared.params)

    with refused("processes=False", "shards of rank 2", "local variables"):
        launch(main)


@pytest.mark.parametrize("offload", [False, True])
def test_background_saves_go_on_beside_steps_and_load_at_another_size(tmp_path, offload):
    def save(mesh):
        params = fshard.shard(mlp(), mesh)
        if offload:
            params = fshard.to_disk(params, tmp_path / "disk")
        pending = fshard.save(tmp_path / "a", params, background=True)
        doubled = fshard.tree.map(lambda x: 2 * x, params)
        meet(mesh)
        pending.wait()
        fshard.save(tmp_path / "b", doubled, background=True)  # The launch waits for this one.
        fshard.save(tmp_path / "c", {"step": 3})  # It has no mesh to go by.
        fshard.save(tmp_path / "d", doubled, background=True)

    def load(mesh):
        like = fshard.shard(mlp(seed=1), mesh)
        close(fshard.load(tmp_path / "a", like), mlp())
        for name in "bd":
            close(fshard.load(tmp_path / name, like), fshard.tree.map(lambda x: 2 * x, mlp()))
        return fshard.load(tmp_path / "c", {"step": 0})

    launch(save, ranks=4, axes={"replicate": 2, "shard": 2})
    assert launch(load) == [{"step": 3}] * 3


def test_nothing_is_left_behind():
    held = []

    def main(mesh):
        params = fshard.shard(torch.ones(4), mesh)
        fshard.jit(fshard.grad(fshard.fsdp(torch.sum)))(params)
        held.extend(map(weakref.ref, (mesh.world, params.local, threading.current_thread())))
        return params

    before = set(threading.enumerate())
    results = launch(main)
    assert set(threading.enumerate()) <= before
    assert [x.local.tolist() for x in results] == [[1, 1], [1, 1], []]
    with refused("has no processes"):
        fshard.gather(results[0])
    del results
    gc.collect()
    assert [x() for x in held] == [None] * 9


def test_a_gpu_and_torchs_peers_are_refused_by_name():
    def compare(mesh, **options):
        data = [torch.full((2, 4), float(mesh.rank))]
        make, loss = lambda: torch.nn.Linear(4, 3), lambda model, x: model(x).square().mean()
        return fshard.testing.compare(make, loss, data, mesh, **options).ok

    with refused("processes=False", '"cuda"'):
        launch(meet, device="cuda")
    with refused("processes=False", '"cuda:1"'):
        launch(lambda mesh: fshard.make_mesh(device="cuda:1"))
    for peer in ("fsdp2", "fsdp1", "ddp"):
        with refused("processes=False", f'"{peer}"', 'peer="single"'):
            launch(lambda mesh, peer: compare(mesh, peer=peer), peer)
    with refused("processes=False", "DTensor"):
        launch(lambda mesh: fshard.to_dtensor(fshard.shard(torch.ones(3), mesh)))
    assert launch(lambda mesh: compare(mesh, peer="single")) == [True] * 3
    assert not torch.distributed.is_initialized()


def program(text):
    command = [sys.executable, "-u", "-c", f"import fshard, time\n{textwrap.dedent(text)}"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen(command, stderr=subprocess.STDOUT, text=True, **pipes)


@pytest.mark.slow
def test_pdb_stops_on_any_rank_and_steps_over_a_collective():
    process = program("""
        def main(mesh, stopping):
            if mesh.rank in stopping:
                breakpoint()
            total = fshard.psum(mesh.rank, mesh)
            return total.item()

        print(fshard.launch(main, [2], ranks=4, timeout=0.001, processes=False))
        fshard.launch(main, range(4), ranks=4, processes=False)
    """)
    skip = "next\n" if sys.version_info >= (3, 13) else ""
    output, _ = process.communicate(
        f"{skip}next\np 'sum', mesh.rank, total\ncontinue\nquit\ny\n", 200
    )
    assert "('sum', 2, tensor(6))" in output and "[6, 6, 6, 6]" in output, output
    assert output.count("<string>(6)main()") <= 2 and process.returncode, output


@pytest.mark.slow
def test_ctrl_c_reaches_each_rank_once_and_a_second_ends_them(tmp_path):
    process = program(f"""
        import signal, threading, torch

        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

        def train(mesh):
            params = fshard.shard(torch.ones(8), mesh)
            try:
                fshard.psum(1, mesh)
                print("ready") if mesh.rank == 3 else None
                while True:
                    fshard.grad(fshard.fsdp(torch.sum))(params)
            except KeyboardInterrupt:
                fshard.save({str(tmp_path / "last")!r}, params)
                return "saved"

        def stubborn(mesh):
            while True:
                try:
                    print("ready")
                    while True:
                        pass
                except KeyboardInterrupt:
                    pass

        def asleep(mesh):
            print("ready")
            time.sleep(1000)

        barrier = threading.Barrier(2)
        try:
            fshard.launch(lambda mesh: barrier.wait(), ranks=2, processes=False)
        except fshard.FshardError as error:
            print(str(error)[:22])
        for main in [train] * 5 + [stubborn, asleep]:
            try:
                print(*fshard.launch(main, ranks=4, processes=False))
            except KeyboardInterrupt:
                print("interrupted")
    """)
    expected = ["ready", "saved saved saved saved"] * 5 + ["ready", "ready", "interrupted"]
    try:
        for words in ["Deadlock: rank 0 waits", *expected, "ready", "interrupted"]:
            assert process.stdout.readline().strip() == words
            if words == "ready":
                process.send_signal(signal.SIGINT)
        assert process.wait(200) == 0
    finally:
        process.kill()
