"""What one run of a recomputed function did to the tensors that are being differentiated.

Two runs can give the same result and other gradients, as when a straight-through estimator's scale
has changed. Their operators then show it.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fshard.utils import dispatch, torch_compat

Observer = Callable[[Any, Sequence[Any], Sequence[Tensor]], None]
"""Sees an operator, its arguments and its results."""


class Steps:
    def __init__(self) -> None:
        self._ops: list[Any] = []
        self._numbers: list[str] = []
        self._outsiders: list[list[weakref.ref[Tensor]]] = []

    def observer(self, inputs: Sequence[Tensor]) -> Observer:
        bare = [torch_compat.layers(x)[-1] for x in inputs]
        derived = {torch_compat.storage_id(x): True for x in bare if x.layout == torch.strided}

        def observe(op: Any, args: Sequence[Any], made: Sequence[Tensor]) -> None:
            read = [x for x in dispatch.tensors_in(args) if x.layout == torch.strided]
            known = [derived.get(torch_compat.storage_id(x)) for x in read]
            matters = any(known) or any(x.requires_grad for x in read)
            if op.is_view:
                return
            derived.update(dict.fromkeys(map(torch_compat.storage_id, made), matters))
            if matters and any(x.is_floating_point() or x.is_complex() for x in made):
                self._ops.append(op)
                self._numbers.append(
                    repr([x for x in args if isinstance(x, int | float | complex)])
                )
                outside = (x for x, seen in zip(read, known, strict=True) if seen is None)
                self._outsiders.append([weakref.ref(x) for x in outside if type(x) is Tensor])

        return observe

    def differences(self, later: "Steps") -> Iterator[tuple[str, Tensor | bool]]:
        """What may differ, each with whether it does.

        Other operators are no difference in themselves, since the first run may fill a cache.
        """
        if self._ops != later._ops:
            return
        columns = self._numbers, later._numbers, self._outsiders, later._outsiders
        for op, first, second, olds, news in zip(self._ops, *columns, strict=True):
            if first != second:
                yield f"{op.__name__} with {second[1:-1]} in place of {first[1:-1]}", True
            for old, new in zip(olds, news, strict=True) if len(olds) == len(news) else ():
                if (a := old()) is not None and (b := new()) is not None and a is not b:
                    flag = a.shape != b.shape or differs(a, b).any()
                    yield f"{op.__name__} on another closed-over tensor", flag


def differs(a: Tensor, b: Tensor) -> Tensor:
    """For each element. A NaN equals a NaN."""
    return (a != b) & ((a == a) | (b == b))
