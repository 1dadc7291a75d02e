"""Threads of which one runs at a time, and the ranks that they belong to."""

import bisect
import contextlib
import ctypes
import itertools
import math
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from fshard.core.context import recorder
from fshard.core.mesh import Axes, Mesh, World
from fshard.utils.errors import FshardError, listing, user_frame

_STUCK_SECONDS = 2
"""How long a thread gets to come out of a call into C, before which nothing can be raised in it."""
_WAITING = threading.Condition.wait.__code__


class Rank:
    """Stands for a rank's process, and holds what fshard would keep there."""

    def __init__(self, turns: "Turns", number: int, size: int) -> None:
        self.turns, self.number, self.size = turns, number, size
        self.ended = self.interrupted = False
        self.serials = itertools.count()
        self.worlds = weakref.WeakSet[World]()
        self.newest: dict[Axes, Mesh] = {}
        """The newest mesh of each shape, newest last."""
        self.copies = weakref.WeakKeyDictionary[Any, Any]()
        """This rank's own copy of each `jit` function that was made outside it."""

    def check_may_wait(self) -> None:
        if current_rank() is not self:
            raise FshardError(
                f"With processes=False, the mesh and the shards of rank {self.number} can be used "
                "only by the thread that launch started for that rank. Keep them in its local "
                "variables, since ranks share other objects, or pass processes=True."
            )
        if recorder.get() is not None:  # The next rank would need the recording's lock.
            raise FshardError(
                "With processes=False, a rank cannot wait for the others while jit records it, as "
                "shard and make_mesh do. Make this call outside jit, or pass processes=True."
            )

    def wait(self, ready: Callable[[], bool], seconds: float = math.inf) -> bool:
        """Lets others run until `ready()`. False if the time is up, because none of them can."""
        if not ready():
            self.check_may_wait()
            self.turns.pause(ready, seconds)
        return ready()


class _Thread(threading.Thread):
    def __init__(self, rank: Rank, work: Callable[[], None], name: str, stateless: bool) -> None:
        super().__init__(target=work, name=f"fshard rank {rank.number} {name}".strip(), daemon=True)
        self.rank, self.is_main, self.stateless = rank, not name, stateless
        self.ready: Callable[[], bool] = lambda: True
        self.deadline = math.inf
        self.exposed = False
        """Whether it is running the rank's function, in which an interrupt may be raised."""
        self.turn = threading.Lock()
        self.turn.acquire()


def current_rank() -> Rank | None:
    """The rank that this thread belongs to, unless ranks are processes."""
    thread = threading.current_thread()
    return thread.rank if isinstance(thread, _Thread) else None


class Turns:
    """Runs the threads of one launch. It calls `switch_to` with each one's rank before its turn."""

    def __init__(self, switch_to: Callable[[Rank], None]) -> None:
        self.switch_to = switch_to
        self.mail = weakref.WeakValueDictionary[object, Any]()
        self.deadlock = ""
        """Where each rank stood when none could go on."""
        self._threads: list[_Thread] = []
        self._ending: list[_Thread] = []
        self._finished = threading.Event()
        self._exposure = threading.Lock()
        self._now, self._reached, self._killed = 0.0, 0, False

    def start(
        self, rank: Rank, work: Callable[[], None], name: str = "", *, stateless: bool = False
    ) -> None:
        """Adds a thread to `rank`. The one with no `name` is its main thread. A `stateless` one
        reads nothing that `switch_to` would put in place."""

        def run() -> None:
            thread.turn.acquire()
            try:
                work()
            finally:
                self._threads.remove(thread)
                self._ending = [x for x in self._ending if x.is_alive()] + [thread]
                self._pass_turn()

        thread = _Thread(rank, run, name, stateless)
        with self.exposed(False):
            thread.start()
            bisect.insort(self._threads, thread, key=lambda x: x.rank.number)

    def pause(self, ready: Callable[[], bool], seconds: float) -> None:
        me: Any = threading.current_thread()
        with self.exposed(False):
            me.ready = lambda: ready() or self._killed or (me.is_main and me.rank.interrupted)
            me.deadline = self._now + seconds
            self._pass_turn()
            me.turn.acquire()
            me.ready = bool  # What it waited for may now be collected.
        if self._killed:
            raise SystemExit

    def _pass_turn(self) -> None:
        if not self._threads:
            self._finished.set()
            return
        # A round is played out first, and then the ranks go on in order. Were rank 0 always first,
        # it would wake for each peer's message, and not once for all of them.
        if ready := [x for x in self._threads if x.ready()]:
            chosen = min(ready, key=lambda x: (not x.stateless, x.rank.number < self._reached))
        else:
            chosen = min(self._threads, key=lambda x: x.deadline)
            if chosen.deadline - self._now > _STUCK_SECONDS and not self.deadlock:
                self.deadlock = self._whereabouts()
            self._now = chosen.deadline
        self._reached = 0 if chosen.stateless else chosen.rank.number
        if not chosen.stateless:
            self.switch_to(chosen.rank)
        chosen.turn.release()

    def _whereabouts(self) -> str:
        ranks = defaultdict[str, list[int]](list)
        for thread in [x for x in self._threads if x.is_main]:
            line = user_frame(_frame(thread))
            ended = line.startswith(threading.__file__)
            ranks["its end" if ended else line].append(thread.rank.number)
        return " ".join(f"At {line}: rank {listing(some)}." for line, some in ranks.items())

    @contextlib.contextmanager
    def exposed(self, exposed: bool) -> Iterator[None]:
        """A block in which this thread can be interrupted, or one in which that must wait."""
        me = threading.current_thread()
        if not isinstance(me, _Thread):
            yield
            return
        before = me.exposed
        try:
            self._expose(me, exposed)
            yield
        finally:
            self._expose(me, before)

    def _expose(self, thread: _Thread, exposed: bool) -> None:
        with self._exposure:
            thread.exposed = exposed
            if exposed and thread.rank.interrupted:
                thread.rank.interrupted = False
                raise KeyboardInterrupt

    def interrupt(self, kind: type[BaseException] = KeyboardInterrupt) -> _Thread | None:
        """Raises `kind` in the running rank, whose thread it returns, and interrupts the others."""
        running = None
        with self._exposure:
            for thread in [x for x in self._threads if x.is_main]:
                if thread.exposed:
                    running = thread
                    _raise_in(thread, kind)
                else:
                    thread.rank.interrupted = True
        return running

    def rearm(self) -> Callable[[], None] | None:
        """Interrupts this rank again when it next waits, or when the result is called."""
        me = threading.current_thread()
        if not isinstance(me, _Thread) or me.rank.turns is not self or not me.is_main:
            return None

        def repeat() -> None:
            with self._exposure:
                if me.exposed and me.rank.interrupted:
                    me.rank.interrupted = False
                    _raise_in(me, KeyboardInterrupt)

        me.rank.interrupted = True
        return repeat

    def run(self, mains: dict[Rank, Callable[[], None]]) -> None:
        """Returns when all threads have ended. Ctrl-C interrupts each rank, and a second kills."""
        try:
            try:
                while mains:
                    self.start(*mains.popitem())
            except BaseException:
                self.interrupt()
                raise
            finally:
                self._pass_turn()
            try:
                self._watch()
            except KeyboardInterrupt:
                running = self.interrupt()
                place = _place(running)
                if not self._finished.wait(_STUCK_SECONDS) and running and _place(running) == place:
                    raise
                self._finished.wait()
        except BaseException:
            self._killed = True
            self.interrupt(SystemExit)
            self._finished.wait(_STUCK_SECONDS)
            raise
        while self._ending:
            self._ending.pop().join()

    def _watch(self) -> None:
        """Waits for the end. Raises if a rank waits for some thread, and none is free to run."""
        before = None
        while not self._finished.wait(_STUCK_SECONDS / 2):
            running = next((x for x in self._threads if x.exposed), None)
            alone = sum(not isinstance(x, _Thread) for x in threading.enumerate()) == 1
            frame = _frame(running) if alone else None
            waiting = frame and frame.f_code is _WAITING and frame.f_locals["timeout"] is None
            if running and waiting and frame is before:
                raise FshardError(
                    f"Deadlock: rank {running.rank.number} waits for a queue, an event or a "
                    "barrier, but with processes=False no other rank runs until it waits in "
                    "fshard. Use a collective, such as fshard.psum(0, mesh)."
                )
            before = frame


def _raise_in(thread: _Thread, kind: type[BaseException]) -> None:
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(kind))


def _frame(thread: _Thread | None) -> FrameType | None:
    return None if thread is None else sys._current_frames().get(thread.ident or 0)


def _place(thread: _Thread | None) -> object:
    """The instruction at which a thread stands."""
    frame = _frame(thread)
    return (frame, frame.f_lasti) if frame else object()
