"""The pool itself: its failures, its meshes, and the transport that each world names."""

import contextlib
from unittest import mock

import pytest
import torch

import fshard
from fshard.distributed.transport import c10d, p2p, shared_memory

from support.oracle import close
from support.pool import long, on_both, run, slow


def fail_on_one_rank(mesh):
    assert mesh.rank != 1, "the expected failure"


def test_a_failure_on_any_rank_fails_the_test():
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1.*the expected failure"):
        run(2, fail_on_one_rank)


def place(mesh):
    return mesh.rank, mesh["replicate"].rank, mesh["shard"].rank


def test_ranks_fill_the_mesh():
    assert run("2x2", place) == [(0, 0, 0), (1, 0, 1), (2, 1, 0), (3, 1, 1)]


SENDERS = {"shared memory": (shared_memory, "send"), "p2p": (p2p, "_post"), "c10d": (c10d, "start")}


def transports_of_a_gather(mesh):
    with contextlib.ExitStack() as stack:
        spies = {
            name: stack.enter_context(mock.patch.object(*sender, wraps=getattr(*sender)))
            for name, sender in SENDERS.items()
        }
        close(fshard.shard(torch.arange(5.0), mesh), torch.arange(5.0))
    return [name for name, spy in spies.items() if spy.called]


@pytest.mark.parametrize(
    ("world", "transport"),
    [(3, "shared memory"), ("sockets 2", "p2p"), ("c10d 2", "c10d"), ("sim 2", "c10d")],
)
def test_a_world_names_its_transport(world, transport):
    assert run(world, transports_of_a_gather)[0] == [transport]


def test_a_twin_on_simulated_gpus_is_slow_unless_it_is_named_or_its_world_is_long():
    test = on_both(1, "sockets 2", slow("c10d 2"), slow(3), long("2x2"), quick=3)(place)
    one, two, three, four = test.pytestmark[0].args[1][5:]
    assert (one, two, three, four) == (slow("sim 1"), slow("sim 2"), "sim 3", long("sim 2x2"))
