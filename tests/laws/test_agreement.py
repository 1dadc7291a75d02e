"""The Agreement law: ranks that differ all raise before data moves, and the mesh stays usable."""

import contextlib
import signal
import time
from unittest import mock

import pytest
import torch

import fshard
from fshard.distributed import transport
from fshard.distributed.agreement import control_plane

from support.oracle import MODES, batches, close, layer, mlp, mlp_loss, refused
from support.pool import on_both, slow
from support.waiting import until


@contextlib.contextmanager
def disagreeing(mesh, *words):
    with pytest.MonkeyPatch.context() as patch, refused(*words):
        patch.setattr(transport, "start", lambda *_: pytest.fail("data moved"))
        yield
    assert fshard.psum(1, mesh) == mesh.size


@on_both(slow(2), "sockets 3", "2x2")
def test_shard_names_the_leaf_that_differs(mesh):
    odd, last = mesh.rank == mesh.size - 1, f"rank {mesh.size - 1}"
    same = {"a": torch.zeros(3), "head": torch.ones(7, 4)}
    for other, words in [
        (same | {"head": torch.ones(8, 4)}, [r"\(7, 4\)", r"\(8, 4\)"]),
        (same | {"head": torch.ones(7, 4).half()}, ["float32", "float16"]),
        (same | {"head": torch.ones(7, 4).index_fill(0, torch.tensor(6), 2)}, ["values"]),
        ({"a": same["a"], "tail": same["head"]}, ['"tail"']),
        ({"a": same["a"]}, []),
    ]:
        with disagreeing(mesh, '"head"', "(?i:rank 0)", last, *words):
            fshard.shard(other if odd else same, mesh)
    with disagreeing(mesh, '"a"', "no dim 5"):
        fshard.shard(same, mesh, rule=lambda path, x: {"shard": 5 if odd else 0})


@on_both(2, slow(4))
def test_reordered_and_skipped_layers_of_equal_size_are_caught(mesh):
    x, odd = batches(mesh)[mesh.rank], mesh.rank == 1
    together = fshard.shard(mlp()["layers"], mesh)
    apart = [fshard.shard(p, mesh) for p in mlp()["layers"]]

    def forward(layers, order):
        y = x
        for i in order:
            y = fshard.fsdp(layer)(layers[i], y)
        return y

    for mode in MODES:
        for order in [(1, 0, 2), (1, 2)]:
            with disagreeing(mesh, r'"0\.[wb]"', r'"1\.[wb]"', "rank 1"):
                mode(forward)(together, order if odd else (0, 1, 2))
            with disagreeing(mesh, "rank 1"):
                mode(forward)(apart, order if odd else (0, 1, 2))
        with disagreeing(mesh, "shard call"):
            mode(fshard.gather)(apart[odd])


@on_both("2x2", quick="2x2")
def test_plain_collectives_compare_kind_group_dtype_and_shape(mesh):
    x, odd = torch.ones(4, dtype=torch.float16), mesh.rank == 3
    for mode in MODES:
        for other, word in [
            (lambda x, m: fshard.all_gather(x, m["shard"]), "all_gather"),
            (lambda x, m: fshard.pmean(x, m["shard"]), "mean"),
            (lambda x, m: fshard.psum(x, m["replicate"]), "replicate"),
            (lambda x, m: fshard.psum(x.bfloat16(), m["shard"]), "bfloat16"),
            (lambda x, m: fshard.psum(x[:2], m["shard"]), r"\(2,\)"),
        ]:
            with disagreeing(mesh, word, "rank 3"):
                mode(other if odd else lambda x, m: fshard.psum(x, m["shard"]))(x, mesh)


@on_both("sockets 3", slow(4))
def test_plans_are_compared_on_every_call(mesh):
    p, x, odd = fshard.shard(mlp(), mesh), batches(mesh)[mesh.rank], mesh.rank == 2
    gradient = fshard.grad(fshard.fsdp(mlp_loss))
    train, evaluate = fshard.jit(gradient), fshard.jit(fshard.fsdp(mlp_loss))
    other = fshard.jit(gradient, schedule=fshard.Schedule(bucket_bytes=0))
    expected = fshard.gather(train(p, x))
    evaluate(p, x), other(p, x)
    for wrong in (evaluate, other, gradient):
        with disagreeing(mesh, "rank 2"):
            (wrong if odd else train)(p, x)
    close(train(p, x), expected)


@on_both("sockets 3", slow(4))
def test_one_ranks_failure_to_record_reaches_all(mesh):
    def loss(p, x):
        if mesh.rank == 1 and x.sum() > 0:
            x = -x
        return mlp_loss(p, x)

    p, x = fshard.shard(mlp(), mesh), batches(mesh)[mesh.rank]
    with disagreeing(mesh, r"test_agreement.py:\d+", r"x.sum\(\) > 0"):
        fshard.jit(fshard.fsdp(loss))(p, x)
    with pytest.raises(KeyError if mesh.rank == 1 else fshard.FshardError, match="missing"):
        fshard.jit(lambda p: p["missing" if mesh.rank == 1 else "gain"])(p)


@on_both(2)
def test_symbolic_sizes_of_a_collective_are_compared_as_it_runs(mesh):
    f = fshard.jit(lambda x: fshard.all_gather(x, mesh), dynamic=lambda path, x: [0])
    assert len(f(torch.ones(3))) == 6
    with disagreeing(mesh, r"\(4,\)", r"\(5,\)"):
        f(torch.ones(4 + mesh.rank))


@on_both("sockets 3", slow(4))
def test_a_rank_that_never_arrives_is_named(mesh):
    hasty = fshard.make_mesh(timeout=5)
    if mesh.rank != 1:
        with refused("Rank 1 did not arrive", "5 seconds"):
            fshard.psum(1, hasty)
    fshard.psum(1, mesh)


@pytest.mark.parametrize("then", ["save", slow("the same again")])
@on_both(2, slow("sockets 3"), slow(4))
def test_ranks_that_were_interrupted_while_waiting_for_another_go_on(mesh, then, tmp_path):
    def alarmed(vote, finish=control_plane._Vote.finish):
        if not rang:
            rang.append(signal.setitimer(signal.ITIMER_REAL, 0.2))
        return finish(vote)

    rang = []
    weights = fshard.shard(mlp(), mesh)
    if mesh.rank:
        before = signal.signal(signal.SIGALRM, signal.default_int_handler)
        alarm = mock.patch.object(control_plane._Vote, "finish", alarmed)
        with alarm, pytest.raises(KeyboardInterrupt):
            fshard.gather(weights)
        signal.signal(signal.SIGALRM, before)
        (tmp_path / f"left {mesh.rank}").touch()
    else:
        until(lambda: len(list(tmp_path.glob("left *"))) == mesh.size - 1)
        time.sleep(0.3)  # So that they are likely to be waiting again. Either order must work.
    if then == "save":
        fshard.save(tmp_path / "saved", weights)
        weights = fshard.load(tmp_path / "saved", weights)
    close(fshard.gather(weights), mlp(), 0)


@on_both(2)
def test_uneven_work_finishes_inside_one_gather_and_raises_outside(mesh):
    params, x = mlp(), batches(mesh)[0]
    p, count = fshard.shard(params, mesh), 3 + 2 * mesh.rank
    total = fshard.fsdp(lambda w: sum(mlp_loss(w, x) for _ in range(count)))(p)
    close(fshard.psum(total, mesh), 8 * mlp_loss(params, x))
    with refused("all_gather", "all_reduce"):
        for _ in range(count):
            fshard.fsdp(mlp_loss)(p, x)
        fshard.psum(total, mesh)
