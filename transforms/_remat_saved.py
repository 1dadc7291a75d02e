"""The results that `remat(f, save=...)` keeps from its first run for later ones, without `jit`."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard.utils import dispatch, torch_compat
from fshard.utils.rng_state import generator_states, set_generators

Policy = Callable[[Any], bool]


@dataclass
class _Call:
    result: Any
    """`None` once the function has written to it."""
    generators: list[tuple[torch.Generator, Tensor]]
    """As a random operator left them."""


class Saved:
    """Calls are matched in order, among those of one operator on operands of the same form."""

    def __init__(self, save: Policy | None) -> None:
        self._save = save
        self._calls: dict[object, list[_Call]] = defaultdict(list)
        self._holders: dict[int, _Call] = {}

    def keep(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Runs an operator of the first run."""
        result = op(*args, **kwargs)
        if self._save is None:
            return result
        written = dispatch.written(op, args, kwargs)
        for storage in map(torch_compat.storage_id, written):
            if storage in self._holders:
                self._holders.pop(storage).result = None
        made = [x for x in dispatch.tensors_in(result) if x.layout == torch.strided]
        fresh = {*map(torch_compat.storage_id, made)} - {
            *map(torch_compat.storage_id, _dense(args))
        }
        if made and len(fresh) == len(made) and not written and self._save(op):
            call = _Call(_detached(result), generator_states() if dispatch.is_random(op) else [])
            self._calls[_form(op, args)].append(call)
            self._holders.update(dict.fromkeys(fresh, call))
        return result

    def replaying(self) -> dispatch.Handler:
        """What runs the operators of one later run."""
        due = {form: deque(calls) for form, calls in self._calls.items()}

        def run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
            calls = due.get(_form(op, args)) if due else None
            if not calls or (call := calls.popleft()).result is None:
                return op(*args, **kwargs)
            set_generators(call.generators)
            return _detached(call.result)

        return run


def _dense(args: Sequence[Any]) -> list[Tensor]:
    return [x for x in dispatch.tensors_in(args) if x.layout == torch.strided]


def _form(op: Any, args: Sequence[Any]) -> object:
    return op, *((x.shape, x.stride(), x.dtype) for x in _dense(args))


def _detached(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(_detached, result))
    return result.detach() if isinstance(result, Tensor) else result
