"""What a process has one of, and each rank must have for itself."""

import contextlib
import copy
import functools
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.backends import cuda

from fshard.core.context import recorder
from fshard.distributed.in_process.turns import Rank, current_rank
from fshard.utils import torch_compat
from fshard.utils.errors import FshardError
from fshard.utils.object_graph import global_names, reachable

_COPIED = (
    *(Tensor, torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    *(torch.Generator, random.Random, np.random.Generator, np.random.RandomState),
)
"""Each rank gets a copy of a variable that is one of these, or a list or dict with one in it."""


class _Variable(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], object]


def _entry(names: dict[str, Any], name: str) -> _Variable:
    return _Variable(functools.partial(names.get, name), functools.partial(names.__setitem__, name))


def _cell(cell: CellType) -> _Variable:
    def get() -> Any:
        with contextlib.suppress(ValueError):  # It has not been assigned.
            return cell.cell_contents

    return _Variable(get, functools.partial(setattr, cell, "cell_contents"))


def _settings() -> list[_Variable]:
    """Those of the whole process. Others, such as grad mode and autocast, are each thread's own."""
    return [
        _Variable(torch.default_generator.get_state, torch.default_generator.set_state),
        _Variable(random.getstate, random.setstate),
        _Variable(functools.partial(np.random.get_state, legacy=False), np.random.set_state),
        _Variable(torch.get_default_dtype, torch.set_default_dtype),
        _Variable(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        _Variable(
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            lambda flags: torch.set_anomaly_enabled(*flags),
        ),
        _Variable(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        _Variable(cuda.math_sdp_enabled, cuda.enable_math_sdp),
        _Variable(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        _Variable(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        *(_entry(vars(module), name) for module, name in torch_compat.global_flags()),
        *(_entry(vars(sys), name) for name in ("stdout", "stderr")),
        *(_entry(vars(warnings), x) for x in ("filters", "showwarning", "_showwarnmsg_impl")),
    ]


def _variables(work: object) -> list[_Variable]:
    """The variables to copy, of those that the functions in `work` use, or their helpers do."""
    found: dict[object, _Variable] = {}
    functions, seen = reachable(work, (FunctionType,)), set()
    while functions:
        f = functions.pop()
        if f in seen:
            continue
        seen.add(f)
        used: dict[object, _Variable] = {id(cell): _cell(cell) for cell in f.__closure__ or ()}
        used |= {(id(f.__globals__), x): _entry(f.__globals__, x) for x in global_names(f)}
        for key, variable in used.items():
            if _is_to_be_copied(variable.get()):
                found[key] = variable
            else:
                functions += reachable(variable.get(), (FunctionType,))
    return list(found.values())


def _is_to_be_copied(value: Any) -> bool:
    """One that cannot be, such as a dict that also holds a lock, stays shared."""
    try:
        if is_state := any(isinstance(x, _COPIED) for x in optree.tree_leaves(value)):
            _copied(value)
    except Exception:
        return False
    return is_state


def _copied(value: Any) -> Any:
    """A tensor that autograd has computed becomes a leaf, as it does in another process."""
    computed = [x for x in reachable(value, (Tensor,)) if not x.is_leaf]
    return copy.deepcopy(value, {id(x): x.detach().clone().requires_grad_() for x in computed})


class OwnState:
    """The value of each such variable for each rank, and for the caller, whose rank is `None`."""

    def __init__(self, work: object) -> None:
        self._work, self._users = work, _variables(work)
        self._variables = [*self._users, *_settings()]
        self._values: dict[Rank | None, list[Any]] = {}
        self._owner: Rank | None = None

    def add(self, rank: Rank) -> Any:
        """Has `rank` begin with copies of the caller's values. Returns its copy of the work."""
        values, count = [x.get() for x in self._variables], len(self._users)
        try:
            work, values[:count] = _copied((self._work, values[:count]))
        except (TypeError, RuntimeError) as error:
            raise FshardError(
                f"launch cannot copy its arguments for each rank: {error}. Make that value within "
                "the function or, to share it between ranks, close over it."
            ) from error
        self._values[rank] = [list(x) if x is warnings.filters else x for x in values]
        return work

    def switch_to(self, rank: Rank | None) -> None:
        if rank is self._owner:
            return
        with torch_compat.no_transforms(), torch_compat.no_dispatch_modes():
            old = self._values[self._owner] = [x.get() for x in self._variables]
            for variable, before, value in zip(
                self._variables, old, self._values[rank], strict=True
            ):
                if value is not before:
                    variable.set(value)
        self._owner = rank


@contextlib.contextmanager
def refusing_shared_writes(work: object) -> Iterator[None]:
    """Raises if ranks have changed a tensor that was not copied, such as an object's attribute."""

    def state(x: Tensor) -> object:
        grad = x.grad if x.is_leaf else None
        return [
            (id(y), y.is_inference() or torch_compat.version(y)) for y in (x, grad) if y is not None
        ]

    shared = [x for x in reachable(work, (Tensor,)) if type(x) in (Tensor, torch.nn.Parameter)]
    before = list(map(state, shared))
    yield
    for x, old in zip(shared, before, strict=True):
        if state(x) != old:
            raise FshardError(
                f"A rank has changed a tensor of shape {tuple(x.shape)}, or its gradient, and with "
                "processes=False all ranks share that tensor. Pass the object that holds it to "
                "launch as an argument, or make it within the function."
            )


@contextlib.contextmanager
def sharing_forward_mode() -> Iterator[None]:
    """Lets several ranks be within `jvp` at once.

    torch has one level of forward mode for the whole process, and leaving it erases all tangents.
    So the first rank to come enters it, and the last to go leaves it.
    """
    real_enter, real_exit = forward_ad.enter_dual_level, forward_ad.exit_dual_level
    inside: set[Rank | None] = set()

    def enter() -> int:
        if inside and current_rank() not in inside:
            torch_compat.set_dual_level(0)
        else:
            real_enter()
        inside.add(current_rank())
        return 0

    def leave(*, level: int | None = None) -> None:
        nonlocal inside
        ours, rank = inside, current_rank()
        ours.discard(rank)
        if not ours:
            inside = set()
            real_exit(level=level)
            return
        torch_compat.set_dual_level(-1)
        if rank is not None and recorder.get() is None:  # Its tangents last until all have left.
            rank.wait(lambda: not ours, seconds=0)

    try:
        vars(forward_ad).update(enter_dual_level=enter, exit_dual_level=leave)
        yield
    finally:
        vars(forward_ad).update(enter_dual_level=real_enter, exit_dual_level=real_exit)
