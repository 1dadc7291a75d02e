"""`fshard train` under `torchrun --nnodes 2`, with a network namespace for each host."""

import contextlib
import os
import shutil
import subprocess

import pytest

from support.training import TINY, TORCHRUN, finish, on_pool, rows_of, started

pytestmark = pytest.mark.long
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def ip(words):
    return subprocess.run(["ip", *words.split()], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    """Two namespaces whose only link is to each other."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces take root and iproute2")
    names = [f"fshard-{os.getpid()}-{i}" for i in range(2)]
    with contextlib.ExitStack() as undo:
        for name in names:
            ip(f"netns add {name}")
            undo.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev wire")
            ip(f"-n {name} link set wire up")
            ip(f"-n {name} link set lo up")
        yield names


def test_two_hosts_give_the_losses_of_one(hosts, tmp_path):
    flags = [*TINY, "--steps", 10, "--dropout", 0.1]
    job = [*TORCHRUN, "--nnodes", 2, "--master-addr", ADDRESSES[0], "--node-rank"]
    train = ["-m", "fshard", "train", *flags, "--metrics", tmp_path / "two", "--out", tmp_path]
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                started("ip", "netns", "exec", name, *job, i, *train, GLOO_SOCKET_IFNAME="wire")
            )
            for i, name in enumerate(hosts)
        ]
        (first, output), (second, other) = map(finish, processes)
    assert first == second == 0, output + other
    assert "ranks     2 on" in output and "held out" not in other
    losses = [row["loss"] for row in rows_of(tmp_path / "two")]
    assert losses == on_pool(2, tmp_path / "one", *flags).losses
