"""Seeing that a tensor was written, without waiting for its device.

A tensor's version counts most writes, but not those through `.data`, nor batch norm's to its
statistics. To compare values would make the host wait for a GPU. So we mark the tensor's memory as
copy-on-write, which copies nothing, and torch clears that mark when a kernel asks for a pointer to
write through. The catch is that some kernels ask and then only read, as any that is launched by
hand does.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.core.context import recorder
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError
from fshard.utils.tensors import differs
from fshard.utils.torch_compat import bare

_GROWING = ("resize_", "resize_as_")


@contextlib.contextmanager
def refusing_writes(xs: Sequence[Tensor], message: Callable[[int], str]) -> Iterator[None]:
    """Raises `message(i)` if the block changes `xs[i]`.

    The host waits only if some of them may have been written, to compare their values.
    """
    stamps = list(map(_stamp, xs))
    with _marking(xs) as olds:
        yield
        suspects = [
            i
            for i, x in enumerate(xs)
            if _stamp(x) != stamps[i] or (i in olds and not _is_marked(x))
        ]
        verdicts = _differ([(olds.get(i), xs[i]) for i in suspects])
    if any(verdicts):
        raise FshardError(message(suspects[verdicts.index(True)]))


@contextlib.contextmanager
def noting_writes(copies: Mapping[str, Tensor], olds: Mapping[str, Tensor]) -> Iterator[set[str]]:
    """Gives a set, and then fills it with the names of the `copies` that the block has written.

    It never waits. So on a GPU it may name one that has kept its value.
    """
    written: set[str] = set()
    stamps = {name: _stamp(x) for name, x in copies.items()}
    # Torch cannot grow marked memory, and its observers grow theirs in C++ from at most (1,).
    markable = [x for x in copies.values() if x.is_cuda and x.numel() and x.shape != (1,)]
    with _marking(markable) as marked:
        marked.clear()  # With no other holder, a write clears the mark and makes no copy.
        try:
            for x in markable:
                vars(x).update({name: functools.partial(_grow, x, name) for name in _GROWING})
            yield written
        finally:
            for x in markable:
                for name in _GROWING:
                    del vars(x)[name]
        for name, x in copies.items():
            if _stamp(x) != stamps[name] or _has_hidden_write(x, olds[name]):
                written.add(name)


def _has_hidden_write(x: Tensor, old: Tensor) -> bool:
    if recorder.get() is not None or x.is_meta or x.layout is not torch.strided:
        return False
    return _differ([(old, x)])[0] if x.is_cpu else not _is_marked(x)


def _grow(x: Tensor, method: str, *args: Any, **kwargs: Any) -> Any:
    _unmark(x)
    return getattr(Tensor, method)(x, *args, **kwargs)


@contextlib.contextmanager
def _marking(xs: Sequence[Tensor]) -> Iterator[dict[int, Tensor]]:
    """Marks those of `xs` that allow it, and gives their old values, by position."""
    olds: dict[int, Tensor] = {}
    # A write to marked memory may copy it, and torch would do that on the default stream.
    on_side_stream = (
        torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream()
    )
    if recorder.get() is not None or on_side_stream:
        yield olds
        return
    inner = {i: x for i, x in enumerate(map(bare, xs)) if _is_plain(x)}
    first = [x for x in inner.values() if not torch_compat.is_copy_on_write(x)]
    try:
        with _unseen():
            for i, x in inner.items():
                # Memory that cannot be resized is shared, as with NumPy, and must not move.
                if x.untyped_storage().resizable():
                    with contextlib.suppress(RuntimeError):  # Its allocator is an unusual one.
                        olds[i] = torch_compat.lazy_clone(x)
        yield olds
    finally:
        olds.clear()
        for x in first:  # `record_stream` would ignore marked memory.
            _unmark(x)


def _unmark(x: Tensor) -> None:
    if _is_marked(x):
        bare(x).untyped_storage().data_ptr()


def _is_marked(x: Tensor) -> bool:
    return _is_plain(inner := bare(x)) and torch_compat.is_copy_on_write(inner)


def _is_plain(inner: Tensor) -> bool:
    is_dense = type(inner) in (Tensor, torch.nn.Parameter) and inner.layout is torch.strided
    return is_dense and not inner.is_meta and not inner.is_conj()


def _stamp(x: Tensor) -> object:
    """Changes with each write that torch or a recording sees, and when `.data` is assigned."""
    inner, active = bare(x), recorder.get()
    version = None if inner.is_inference() else torch_compat.version(inner)
    if inner.layout is not torch.strided:
        return version
    return version, inner.untyped_storage(), active is not None and active.wrote(inner)


def _differ(pairs: Sequence[tuple[Tensor | None, Tensor]]) -> list[bool]:
    """For each pair, whether its values differ. NaN equals NaN, and `None` equals nothing."""

    def flag(old: Tensor | None, new: Tensor) -> Tensor:
        if old is None or (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return torch.ones((), dtype=torch.bool, device=new.device)
        if new.is_cpu and torch.equal(old, new):
            return torch.zeros((), dtype=torch.bool, device=new.device)
        return differs(old, new).any()

    if not pairs or recorder.get() is not None:
        return [True] * len(pairs)
    with _unseen():
        flags = [flag(None if old is None else bare(old), bare(new)) for old, new in pairs]
        return torch.stack([x.to(flags[0].device) for x in flags]).tolist()


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with torch_compat.no_transforms(), torch_compat.no_dispatch_modes(), torch.no_grad():
        yield
