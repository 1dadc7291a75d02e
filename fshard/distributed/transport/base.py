"""What every transport is, and the handle that it gives."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from fshard.core.comm_op import CommOp
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.control_plane import translate_peer_errors
from fshard.distributed.connections import connections


class Work:
    """A collective in flight. It keeps its buffers alive; `wait` ends it and gives the results."""

    def __init__(self, finish: Callable[[], list[Tensor]]) -> None:
        self._finish = [finish]

    @staticmethod
    def ready(results: list[Tensor]) -> "Work":
        return Work(lambda: results)

    def wait(self) -> list[Tensor]:
        return self._finish.pop()()

    def drain(self) -> None:
        """Ends the work, unless that has been done."""
        if self._finish:
            self.wait()

    def then(self, finish: Callable[[], list[Tensor]]) -> "Work":
        def both() -> list[Tensor]:
            self.wait()
            return finish()

        return Work(both)


class Transport(Protocol):
    """A way to carry collectives. `operands` need only a shape and a dtype."""

    def carries(self, comm: CommOp, operands: Sequence[Any]) -> bool:
        """Whether it takes this collective. The answer is the same on every rank."""

    def start(self, comm: CommOp, xs: Sequence[Tensor]) -> Work:
        """Starts it. The results will be fresh and contiguous.

        Just before it sends, it calls `Connections.lose_step`. So a launch that fails halfway
        leaves this rank out of step. `transport.start` undoes that once this has returned.
        """

    def scratch_bytes(self, comm: CommOp, operands: Sequence[Any]) -> int:
        """About how much memory it holds in flight, beyond operands and results."""


def waiting(mesh: Mesh, works: Sequence[tuple[int | None, Any]], buffers: object = None) -> Work:
    """The backend's `works`, each with the rank of `mesh` that it depends on, if just one.

    `buffers` are kept alive, since NCCL's stream uses them without the allocator's knowledge.
    """
    return Work(lambda: await_works(mesh, works, buffers))


def await_works(mesh: Mesh, works: Sequence[tuple[int | None, Any]], _: object) -> list[Tensor]:
    net = connections(mesh)
    # Given a timeout, NCCL would block the host. Without, it only orders the streams.
    timeout = [net.timeout] if mesh.device.type == "cpu" else []

    def wait() -> None:
        for peer, work in works:
            with translate_peer_errors(net, None if peer is None else mesh.members[peer]):
                work.wait(*timeout)

    blocks_in_c = timeout and works and net.port is None
    net.waits.submit(wait).result() if blocks_in_c else wait()
    return []
