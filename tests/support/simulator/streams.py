"""Streams and events. Kernels run at once, so only copies to and from the host are ordered."""

import collections
import contextlib
import sys
import threading
import traceback
from pathlib import Path

import torch

from support.simulator.memory import host, poison, same_bits, unobserved

syncs = collections.Counter()
"""How often the host has waited for the device, by the line that made it wait."""
debug_mode = "default"


def _files():
    return [(at.f_code.co_filename, line) for at, line in traceback.walk_stack(sys._getframe())]


def _caller():
    ours = ("/torch/", "/simulator/", "contextlib")
    name, line = next(
        (place for place in _files() if not any(part in place[0] for part in ours)), ("torch", 0)
    )
    return f"{Path(name).name}:{line}"


class Copy:
    """An asynchronous copy, until the host has waited for it."""

    def __init__(self, target, source):
        self.target, self.source, self.data = target, source, host(source, writes=False).clone()
        self.caller, self.hidden = _caller(), False
        self.is_download, pinned = source.is_cuda, target if source.is_cuda else source
        self.pinned = range(pinned.data_ptr(), pinned.data_ptr() + pinned.nbytes)
        self.aside = current_stream() is not default
        # torch's FSDP orders its streams in ways that are not modelled.
        self.checked = not any("/torch/distributed/fsdp/" in name for name, _ in _files())

    @property
    def running(self):
        return self.data is not None

    def hide(self):
        self.hidden = True
        poison(self.target)

    def show(self):
        if self.hidden:
            self.hidden = False
            host(self.target).copy_(self.data)

    def arrive(self):
        """The default stream has the upload, so its memory may be freed before the host waits."""
        self.show()
        self.target, self.checked = self.target.new_empty(0), False

    def depart(self):
        """The default stream is past the download, so its source may be changed or freed."""
        source, self.source, self.aside = self.source, None, False
        if not same_bits(source, self.data):
            raise RuntimeError(
                f"RACE: a kernel overwrote what the copy at {self.caller} was reading"
            )

    def finish(self):
        """Whether the host has left the source alone meanwhile."""
        self.show()
        intact = self.is_download or same_bits(self.source, self.data)
        self.target = self.source = self.data = None
        return intact


class Event:
    """A point on a stream. `after` has the copies that it comes after."""

    def __init__(self, *_, **__):
        self.after = set()

    def record(self, stream=None):
        self.after = set((stream or current_stream()).after)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return not any(copy.running for copy in self.after)

    def synchronize(self):
        _finish(self.after)  # torch's debug mode does not see events.


class Stream(Event):
    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        self.after = {copy for copy in self.after | event.after if copy.running}
        with unobserved():
            for copy in event.after:
                if copy.running and not copy.is_download:
                    copy.arrive() if self is default else copy.show()
                elif copy.running and copy.aside and copy.checked and self is default:
                    copy.depart()

    wait_stream = wait_event

    def synchronize(self):
        if debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        _finish(self.after)


default, _thread = Stream(), threading.local()


def current_stream(device=None):
    return getattr(_thread, "stream", default)


@contextlib.contextmanager
def stream(side):
    """What is copied within reads as NaN outside, until a stream there waits for it."""
    outer, known, _thread.stream = current_stream(), set(side.after), side
    try:
        yield
    finally:
        _thread.stream = outer
        with unobserved():
            for copy in side.after - known - outer.after:
                if copy.running and copy.checked:
                    copy.hide()


def synchronize(device=None):
    current_stream().synchronize()


def set_sync_debug_mode(mode):
    global debug_mode
    debug_mode = mode


def _finish(copies):
    syncs[_caller()] += 1
    _retire(copies)


def _follow(stream, pinned, writes):
    """Ends the copies on the memory of `pinned` that the next one on `stream` must come after.

    Any other is still in flight. A download then reads as NaN, and an upload finds a race.
    """
    start, stop = pinned.data_ptr(), pinned.data_ptr() + pinned.nbytes
    clashing = (copy for copy in stream.after if copy.running and (writes or copy.is_download))
    _retire([copy for copy in clashing if copy.pinned.start < stop and start < copy.pinned.stop])


def _retire(copies):
    with unobserved(), torch._C.DisableTorchFunction():  # A source may have been donated.
        raced = [copy for copy in list(copies) if copy.running and not copy.finish()]
    if raced:
        raise RuntimeError(
            f"RACE: the host overwrote pinned memory that the copy at {raced[0].caller} was reading"
        )


def copy_(target, source, non_blocking=False):
    """The kernel of `Tensor.copy_`. Only a copy to or from pinned memory can be asynchronous."""
    with unobserved():
        source = torch.zeros_like(source) if source._is_zerotensor() else source
        if target.is_cuda != source.is_cuda and target.numel():
            if non_blocking and (pinned := target if source.is_cuda else source).is_pinned():
                _follow(current_stream(), pinned, writes=source.is_cuda)
                current_stream().after.add(copy := Copy(target, source))
                if source.is_cuda:
                    copy.hide()
                    return target
            elif source.is_cuda or not non_blocking:
                synchronize()
        host(target).copy_(host(source, writes=False))
    return target
