"""What `data_ptr()` gives while a function is recorded.

A kernel that takes raw pointers, as Triton's do, bypasses the dispatcher: it would run once, on
null, and be missing from the plan. Other code only compares addresses, to find aliases. So it gets
an `Address`, which compares as the real one would and is no integer, so that no kernel accepts it.
One that was never compared was meant for a kernel, even if that kernel's error was caught.
"""

import operator
import sys
import traceback
from typing import Any

from torch import Tensor

from fshard.plan.ir.graph import Op
from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.overrides import Overrides
from fshard.plan.trace.refusals import TAKES_POINTERS, source_line
from fshard.utils import torch_compat
from fshard.utils.errors import CannotRecordError

_ALIGNMENT = 64
"""torch's allocators align memory to so many bytes, or more."""


class Addresses:
    """The addresses that one recording has given out."""

    def __init__(self, graph: GraphBuilder) -> None:
        self._graph = graph
        self.unexplained: dict[object, str] = {}
        """The line that took each address which has not been compared."""
        self.compared: dict[int, str] = {}
        """A line that took an address in each storage which has."""
        self._storages: dict[int, Any] = {}

    def overrides(self) -> Overrides:
        return {
            Tensor.data_ptr: self._of_tensor,
            Tensor.__dlpack__: lambda x, **_: operator.index(self._of_tensor(x)),
            Tensor.is_set_to: self._is_set_to,
            Tensor.untyped_storage: self._storage,
            Tensor.storage: lambda x: (self._storage(x), x.storage())[1],
        }

    def release(self) -> None:
        """C++ holds each storage, so the collector would never free what its method refers to."""
        for storage in self._storages.values():
            del storage.data_ptr

    def check(self) -> None:
        """Raises if an address was used for more than a comparison."""
        for line in self.unexplained.values():
            raise CannotRecordError(f"{line} {TAKES_POINTERS}")

    def check_on_each_call(self) -> None:
        """Inputs were recorded as separate, which those of a later call need not be."""
        inputs = self._graph.inputs_among(self.compared)
        if len(inputs) > 1:
            line = self.compared[next(iter(inputs))]
            check = Op(_require_separate, tuple(inputs.values()), impure=True, line=line)
            self._graph.ops.insert(0, check)

    def _of_tensor(self, x: Tensor) -> "Address | int":
        x = self._graph.fake(torch_compat.layers(x)[-1])
        if torch_compat.statically_true(x.numel() == 0):
            return 0
        return self._taken(torch_compat.storage_id(x), x.storage_offset() * x.element_size())

    def _is_set_to(self, x: Tensor, y: Tensor) -> bool:
        alike = (x.shape, x.stride()) == (y.shape, y.stride())
        return alike and self._of_tensor(x) == self._of_tensor(y)

    def _storage(self, x: Tensor) -> Any:
        """No mode sees the methods of a storage."""
        storage: Any = x.untyped_storage()
        if type(x) is torch_compat.FakeTensor:
            self._storages[identity := torch_compat.storage_id(x)] = storage
            storage.data_ptr = lambda: self._taken(identity, 0)
        return storage

    def _taken(self, storage: int, offset: Any) -> "Address":
        places = list(traceback.walk_stack(sys._getframe()))[::-1]
        names = [at.f_globals.get("__name__", "") for at, _ in places]
        launch = next((i for i, name in enumerate(names) if name.startswith("triton.")), None)
        use = object()
        self.unexplained[use] = line = source_line(places[:launch])
        return Address(self, use, line, storage, offset)


class Address:
    def __init__(self, given: Addresses, use: object, line: str, storage: int, offset: Any) -> None:
        self._given, self._use, self._line = given, use, line
        self._storage, self._offset = storage, offset

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Address) and other._given is self._given:
            return self._place() == other._place()
        if other:  # The number of some real memory.
            self._refuse()
        return not self

    def __hash__(self) -> int:
        return hash(self._place()[0])

    def __bool__(self) -> bool:
        self._given.unexplained.pop(self._use, None)
        return True

    def __add__(self, more: int) -> "Address":
        return Address(self._given, self._use, self._line, self._storage, self._offset + more)

    def __mod__(self, alignment: int) -> Any:
        if _ALIGNMENT % alignment:
            self._refuse()
        self._given.unexplained.pop(self._use, None)
        return self._offset % alignment

    def _place(self) -> tuple[int, int]:
        self._given.unexplained.pop(self._use, None)
        self._given.compared[self._storage] = self._line
        return self._storage, self._offset

    def _refuse(self) -> int:
        self._given.unexplained[object()] = self._line
        raise CannotRecordError(f"{self._line} {TAKES_POINTERS}")

    __index__ = _refuse


def _require_separate(*xs: Tensor) -> None:
    if len(set(map(torch_compat.storage_id, xs))) < len(xs):
        raise CannotRecordError(
            "The function compares the addresses of tensors that it is given or closes over. jit "
            "recorded them as separate, but two share memory. Pass a clone."
        )
