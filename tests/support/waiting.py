"""Ways to wait for other processes that hold however slow or busy the machine is."""

import contextlib
import socket
import time

from support.pool import PATIENCE


def until(condition):
    deadline = time.monotonic() + PATIENCE / 2  # Before the pool gives up, which would say less.
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextlib.contextmanager
def reserved_port():
    """A port on loopback that a server may ask for, and that Linux gives to no one else.

    One that was only found free could go to another test's socket before the server starts.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
