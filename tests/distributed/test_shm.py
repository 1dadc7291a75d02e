"""Collectives through shared memory: the same bits as over sockets, and the same faults."""

import gc
import os
import random
import signal
import threading
import time
from unittest import mock

import psutil
import pytest
import torch

import fshard
from fshard.core.context import effect
from fshard.distributed import shm
from fshard.distributed.connections import connections
from fshard.distributed.job import launch, same_host
from fshard.distributed.shm import PipeChannel, Topic
from fshard.distributed.transport import base, p2p, shared_memory
from fshard.plan.runtime import executor

from support.oracle import autograd, batches, close, layer, mlp, over, randn, refused
from support.pool import on, slow
from support.waiting import until


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on(slow(2), slow(4), "2x2")
def test_the_bits_are_those_of_sockets(mesh, dtype):
    def tree(seed):
        return [randn(*shape, seed=seed, dtype=dtype) for shape in [(300, 700), (7, 3), (1,)]]

    def both_ways():
        return fshard.gather([sharded, fshard.scatter(tree(1 + mesh.rank), sharded)])

    sharded = fshard.shard(tree(0), mesh)
    with mock.patch.object(p2p, "_post", side_effect=AssertionError("it used a socket")):
        shared = both_ways()
    with mock.patch.object(shared_memory, "MOST_BYTES", -1):
        close(shared, both_ways(), 0)
    close(shared[0], tree(0), 0)


OBSTACLES = {
    "the switch": lambda: mock.patch.dict(os.environ, FSHARD_SHARED_MEMORY="0"),
    "no memory": lambda: mock.patch.object(os, "memfd_create", side_effect=OSError),
    "no mapping": lambda: mock.patch.object(same_host, "Arena", side_effect=OSError),
    "another host": lambda: mock.patch.object(os, "readlink", return_value="/dev/null"),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
@on(4)
def test_if_one_rank_cannot_share_memory_all_use_sockets(mesh, obstacle):
    assert connections(mesh).shm is not None
    if mesh.rank == 1:
        with OBSTACLES[obstacle]():
            apart = fshard.make_mesh()
    else:
        apart = fshard.make_mesh()
    assert connections(apart).shm is None
    close(fshard.shard(mlp(), apart), mlp(), 0)


@on(2)
def test_no_descriptor_outlives_its_owner(mesh):
    gc.collect()
    before = psutil.Process().num_fds()
    found = same_host.find_shm_peers(mesh)
    assert psutil.Process().num_fds() > before
    del found
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize("mode", ["eager", "jit"])
@on(4)
def test_a_slow_reader_is_not_overwritten(mesh, mode):
    """Without jit, remat also watches the writes of a gather, and undoes what it sees."""

    def loss(params, x, block=layer):
        for p in params["layers"]:
            x = block(p, x)
        return x.square().mean()

    def slowly(*args):
        time.sleep(0.01 * (mesh.rank == 1))
        return take(*args)

    take, params, xs = PipeChannel.take, {"layers": mlp(depth=5)["layers"]}, batches(mesh)
    gradient = fshard.grad(lambda p, x: loss(p, x, fshard.remat(fshard.fsdp(layer))))
    if mode == "jit":
        gradient = fshard.jit(gradient, schedule=fshard.Schedule(prefetch=2, bucket_bytes=0))
    with mock.patch.object(PipeChannel, "take", slowly):
        grads = gradient(fshard.shard(params, mesh), xs[mesh.rank])
    close(grads, autograd(over(loss, xs), params)[1])


@pytest.mark.parametrize("most", [5, 300])
def test_an_outbox_keeps_unread_blocks_and_reuses_the_rest(most):
    descriptor = os.memfd_create("test")
    os.ftruncate(descriptor, 1200 * (most + 70))  # A tenth or less of all that passes through.
    box, pick, unread = shm.Arena(descriptor, 3), random.Random(0), []
    os.close(descriptor)
    for _ in range(10_000):
        data = pick.randbytes(pick.randrange(1000))
        offset = box.allocate(len(data), [1, 2])
        box.memory[offset : offset + len(data)] = data
        unread += [(offset, data, 1), (offset, data, 2)]
        while len(unread) > most:
            offset, data, reader = unread.pop(pick.randrange(len(unread)))
            assert offset % 64 == 0 and box.memory[offset : offset + len(data)] == data
            box.release(offset, reader)
    with refused("in flight", "prefetch"):
        box.allocate(len(box.memory), [1])


def test_three_ranks_that_overfill_their_pipes_do_not_deadlock():
    pipes = {(a, b): os.pipe() for a in range(3) for b in range(3) if a != b}
    heard, count = {}, 10_000

    def rank(me, channel):
        peers = [(me + 1) % 3, (me + 2) % 3]
        sends = [(peer, Topic.OFFSET, me + i, 60) for peer in peers for i in range(count)]
        turns = [(send[0], channel.send(*send)) for send in sends]
        heard[me] = [channel.take(*turn, 60) for turn in reversed(turns)][::-1]

    ends = [
        PipeChannel(
            {b: ends[1] for (a, b), ends in pipes.items() if a == me},
            {a: ends[0] for (a, b), ends in pipes.items() if b == me},
        )
        for me in range(3)
    ]
    threads = [threading.Thread(target=rank, args=pair) for pair in enumerate(ends)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    for end in (end for pair in pipes.values() for end in pair):
        os.close(end)
    assert heard == {
        me: [(me + ahead) % 3 + i for ahead in (1, 2) for i in range(count)] for me in range(3)
    }


def halting(mesh, halt):
    """Two gathers in a plan, which the ranks have agreed on before any halts between them."""

    def f(weights, x):
        x = x @ weights[0]
        effect(halt, x)
        return x @ weights[1]

    step = fshard.jit(fshard.fsdp(f), schedule=fshard.Schedule(prefetch=0, bucket_bytes=0))
    return step(fshard.shard([torch.eye(3), torch.eye(3)], mesh), torch.ones(3))


@pytest.mark.slow
@on(4)
def test_a_rank_that_stalls_within_a_plan_is_named(mesh):
    halting(mesh, lambda _: None)  # A first recording is slow.
    hasty = fshard.make_mesh(timeout=5)
    if mesh.rank == 1:
        with refused("has ended or lost its connection"):
            halting(hasty, lambda _: fshard.psum(1, mesh))
    else:
        with refused("Rank 1 did not arrive", "5 seconds"):
            halting(hasty, lambda _: None)
        fshard.psum(1, mesh)


@pytest.mark.parametrize("where", ["between two starts", "within a start"])
@on(2)
def test_ranks_that_were_interrupted_never_pair_off_the_wrong_messages(mesh, where, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    def after_sending(channel, peer, topic, *others):
        turn = send(channel, peer, topic, *others)
        return turn if topic is Topic.DIGEST else interrupt()

    def waiting(work):  # The plan keeps this function after the patch has ended.
        return wait(work) if base.Work.wait is wait else interrupt()

    weights = fshard.shard([torch.ones(2), torch.zeros(2)], mesh)
    send, wait = PipeChannel.send, base.Work.wait
    step = fshard.jit(fshard.gather, schedule=fshard.Schedule(prefetch=0, bucket_bytes=0))
    if where == "between two starts":
        early = mock.patch.object(executor, "run", interrupt)
        late = mock.patch.object(base.Work, "wait", waiting)
    else:
        early = mock.patch.object(shared_memory, "_write", interrupt)
        late = mock.patch.object(PipeChannel, "send", after_sending)
    with early if mesh.rank else late, pytest.raises((KeyboardInterrupt, fshard.PeerError)):
        step(weights)
    for again in (fshard.gather, step):
        close(again(weights), [torch.ones(2), torch.zeros(2)])
    fshard.save(tmp_path, weights)
    close(fshard.load(tmp_path, weights)[0].local, torch.ones(1))


def dying(mesh, file):
    try:
        halting(mesh, lambda _: mesh.rank and os.kill(os.getpid(), signal.SIGKILL))
    except fshard.FshardError as error:
        file.write_text(str(error))


@pytest.mark.slow
def test_a_rank_that_is_killed_within_a_plan_is_named(tmp_path):
    def wait_for_rank_0(*args):
        until(lambda: file.exists() and file.read_text())
        return death(*args)

    death, file = launch._death, tmp_path / "error"
    with mock.patch.object(launch, "_death", wait_for_rank_0), refused("Rank 1 was killed"):
        fshard.launch(dying, file, ranks=2)
    assert file.read_text().startswith("Rank 1 has ended")
