"""A kernel that updates any number of leaves in one call, as torch's `_foreach` operators do."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Foreach:
    """Takes `shared` tensors, and then `width` for each leaf. A plan may join two equal calls.

    It calls `kernel` with the `constants`, the shared tensors, and `width` lists.
    """

    kernel: Callable[..., None]
    constants: tuple[object, ...]
    shared: int
    width: int

    @property
    def __name__(self) -> str:
        return self.kernel.__name__

    def __call__(self, *xs: Tensor) -> None:
        columns = (xs[self.shared + i :: self.width] for i in range(self.width))
        self.kernel(*self.constants, *xs[: self.shared], *columns)
