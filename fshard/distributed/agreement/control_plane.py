"""Small values combined over all ranks of a job, up a tree of links and down again.

A rank sends at most six messages in a round, however many ranks there are. It first greets its
neighbours, so one that stays silent is late itself, and is not just waiting for another. A rank
that finds a neighbour late or gone tells the others, and so every rank's error names the same one.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any, NoReturn

from fshard.distributed.agreement.links import (
    Incoming,
    Link,
    PipeLink,
    SocketLink,
    parent_and_children,
)
from fshard.distributed.connections import Connections
from fshard.distributed.in_process.mail import MailLink, Port
from fshard.utils.errors import PeerLostError

_Holders = dict[str, set[int]]
"""Each distinct text, with the ranks that hold it."""

_MIXED = 0
"""The outcome of a vote in which ranks differ. A rank's own vote is odd."""


def connect(net: Connections, store: Any) -> None:
    """Links this rank to its neighbours. No other mesh may use the keys of `store`."""
    parent, children = parent_and_children(net.rank, net.size)
    for peer in (*children, parent):
        with translate_peer_errors(net, peer):
            net.links[peer] = SocketLink(store, net.rank, peer, net.timeout)


def connect_in_process(net: Connections, port: Port) -> None:
    parent, children = parent_and_children(net.rank, net.size)
    net.port, net.links = port, {peer: MailLink(port, peer) for peer in (*children, parent)}


def unanimous(net: Connections, digest: bytes) -> bool:
    """Whether all ranks hold the same `digest`, going by 62 of its bits."""
    mine = int.from_bytes(digest[:8]) >> 1 | 1
    net.votes += 1
    return bool(_Vote(net, _quickest_links(net), mine).finish() == mine)


def all_gather_text(net: Connections, text: str) -> list[str]:
    """Each rank's `text`."""
    holders: _Holders = _Gathering(net, net.links, {text: {net.rank}}).finish()
    texts = {rank: text for text, ranks in holders.items() for rank in ranks}
    return [texts[rank] for rank in range(net.size)]


def give_up(net: Connections, culprit: int | None, *, late: bool) -> None:
    """Ends the mesh, and tells the neighbours whom to blame when they next wait for this rank."""
    if net.lost is None:
        net.lost = culprit, late
        for link in _quickest_links(net).values():
            link.send(_blame(net.rank if culprit is None else culprit, late))


def _blame(culprit: int, late: bool) -> int:
    """Both as one negative number, which no vote or length can be taken for."""
    return ~(2 * culprit + int(late))


@contextlib.contextmanager
def translate_peer_errors(net: Connections, peer: int | None) -> Iterator[None]:
    """Turns a backend's failure to reach `peer` into an error that names it."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise _peer_error(net, peer, _is_timeout(error)) from error


def _is_timeout(error: Exception) -> bool:
    return "timed out" in str(error).lower() or "timeout" in str(error).lower()


def _peer_error(net: Connections, peer: int | None, late: bool) -> PeerLostError:
    who = "Another rank" if peer is None else f"Rank {peer}"
    if late and net.port is not None:
        return PeerLostError(
            f"Deadlock: {who.lower()} will never arrive where rank {net.rank} is waiting for it, "
            f"since every rank is waiting. {net.port.rank.turns.deadlock} Make the same calls, on "
            "the same meshes, on every rank.",
            peer,
            late=True,
        )
    if late:
        return PeerLostError(
            f"{who} did not arrive within the timeout of {net.timeout.total_seconds():g} "
            f"seconds (rank {net.rank} was waiting). Make the same calls on every rank, or "
            "pass make_mesh a longer timeout. This mesh can no longer be used.",
            peer,
            late=True,
        )
    return PeerLostError(
        f"{who} has ended or lost its connection (rank {net.rank} was waiting). "
        "Look at its output for the cause, then restart the job.",
        peer,
    )


def _quickest_links(net: Connections) -> Mapping[int, Link]:
    if net.shm is None:
        return net.links
    return {peer: PipeLink(net.shm.pipes, peer, net.timeout) for peer in net.links}


class _Vote:
    """Merges a number from each rank. A negative number on a link names a lost rank."""

    def __init__(self, net: Connections, links: Mapping[int, Link], mine: Any) -> None:
        if net.lost is not None:
            raise _peer_error(net, *net.lost)
        self._net, self._links, self._mine = net, links, mine
        self._greetings: dict[int, Incoming] = {}
        self._answers: dict[int, Incoming] = {}
        for peer, link in links.items():
            try:
                if net.size > 2:
                    self._greetings[peer] = link.expect()
                self._answers[peer] = link.expect()
            except RuntimeError as error:
                self._give_up(peer, _is_timeout(error), error)
        for peer in self._greetings:
            links[peer].send(0)

    def merge(self, ours: Any, theirs: Any) -> Any:
        """Both together. Merging a rank's value in twice changes nothing."""
        return ours if ours == theirs else _MIXED

    def send(self, peer: int, value: Any) -> None:
        self._links[peer].send(value)

    def receive(self, peer: int, number: int) -> Any:
        """The value that `peer` began to send with `number`."""
        return number

    def finish(self) -> Any:
        """The merged value."""
        net, value = self._net, self._mine
        parent, children = parent_and_children(net.rank, net.size)
        for peer, greeting in self._greetings.items():
            self._hear(peer, greeting, net.timeout)
        # A neighbour that has greeted us reports a late rank within one timeout of its own.
        patience = net.timeout * (2 if self._greetings else 1)
        for sources, targets in ((children, [parent]), ([parent], children)):
            for peer in sources:
                number = self._hear(peer, self._answers[peer], patience)
                value = self.merge(value, self.receive(peer, number))
            for peer in targets:
                self.send(peer, value)
        for link in self._links.values():
            link.flush(patience)
        return value

    def _hear(self, peer: int, incoming: Incoming, timeout: timedelta) -> int:
        try:
            number = incoming(timeout)
        except (RuntimeError, OSError) as error:
            self._give_up(peer, _is_timeout(error), error)
        if number < 0:
            culprit, late = divmod(~number, 2)
            self._give_up(culprit, bool(late), None)
        return number

    def _give_up(self, culprit: int, late: bool, cause: Exception | None) -> NoReturn:
        self._net.lost = culprit, late
        for link in self._links.values():
            link.send(_blame(culprit, late))
        raise _peer_error(self._net, culprit, late) from cause


class _Gathering(_Vote):
    """Equal values travel once, so naming one odd rank among a thousand takes two texts."""

    def merge(self, ours: _Holders, theirs: _Holders) -> _Holders:
        return ours | {text: ranks | ours.get(text, set()) for text, ranks in theirs.items()}

    def send(self, peer: int, value: _Holders) -> None:
        body = json.dumps(value, default=list).encode()
        self._net.links[peer].send(len(body))
        self._net.links[peer].send_bytes(body)

    def receive(self, peer: int, number: int) -> _Holders:
        try:
            body = self._net.links[peer].expect_bytes(number)(self._net.timeout)
        except RuntimeError as error:
            self._give_up(peer, _is_timeout(error), error)
        return {text: set(ranks) for text, ranks in json.loads(body).items()}
