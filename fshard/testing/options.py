"""The one set of options that drives both sides of a comparison."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from fshard import optim
from fshard.transforms.accumulate import Weight
from fshard.utils.errors import FshardError, listing

# No weight decay: torch.optim skips a parameter with no gradient, where fshard has zeros.
OPTIMIZERS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "sgd": (optim.sgd, torch.optim.SGD),
    "momentum": (
        functools.partial(optim.sgd, momentum=0.9),
        functools.partial(torch.optim.SGD, momentum=0.9),
    ),
    "adamw": (
        functools.partial(optim.adamw, weight_decay=0),
        functools.partial(torch.optim.AdamW, weight_decay=0),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `compare`. docs/differential-testing.md says what each does to each side."""

    dtype: torch.dtype | None = None
    narrow_reduce: bool = False
    reshard: bool = True
    prefetch: int = 1
    remat: bool = False
    microbatches: int = 1
    reduce: Literal["each", "once"] = "each"
    weight: Weight | None = None
    offload: Literal["host", "disk"] | None = None
    clip: float | None = None
    optimizer: str = "sgd"
    lr: float = 1e-2
    evaluate_first: int = 0
    jit: bool | None = None
    compile: bool = False
    blocks: type[nn.Module] | tuple[type[nn.Module], ...] | None = None
    input_grads: bool = True
    tolerance: float | None = None
    seed: int = 0
    ours: Callable[[nn.Module], Any] | None = None

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                self._refuse(name, f"one of {listing(map(repr, allowed))}")
        for name, least in _COUNTS.items():
            if type(getattr(self, name)) is not int or getattr(self, name) < least:
                self._refuse(name, f"a whole number, {least} or more")
        for name in ("clip", "lr", "tolerance"):
            value = getattr(self, name)
            positive = isinstance(value, int | float) and 0 < value < math.inf
            if not positive and (value is not None or name == "lr"):
                self._refuse(name, "a positive number")
        if self.weight is not None and not callable(self.weight):
            self._refuse("weight", "a function of a microbatch")
        if self.ours is not None and not callable(self.ours):
            self._refuse("ours", "a function of the model, such as one that calls from_pretrained")
        if self.ours is not None and self.remat:
            self._refuse("remat", "it to from_pretrained or from_module, within `ours`")
        classes = self.blocks if isinstance(self.blocks, tuple) else [self.blocks or nn.Module]
        if not all(isinstance(cls, type) for cls in classes):
            self._refuse("blocks", "a module class, or a tuple of them")
        if self.narrow_reduce and self.dtype is None:
            self._refuse("narrow_reduce", "a dtype with it, such as torch.bfloat16")
        if self.compile and self.jit is False:
            self._refuse("jit", "True, since compile needs it")

    def _refuse(self, name: str, wanted: str) -> None:
        raise FshardError(f"{name} is {getattr(self, name)!r}. Pass {wanted}.")

    def changed(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def our_optimizer(self) -> optim.Optimizer:
        made: optim.Optimizer = OPTIMIZERS[self.optimizer][0](self.lr)
        return made

    def torch_optimizer(self, params: Iterable[Tensor], **kwargs: Any) -> torch.optim.Optimizer:
        made: torch.optim.Optimizer = OPTIMIZERS[self.optimizer][1](params, lr=self.lr, **kwargs)
        return made


_CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": (None, torch.bfloat16, torch.float16, torch.float32),
    "reduce": ("each", "once"),
    "offload": (None, "host", "disk"),
    "optimizer": tuple(OPTIMIZERS),
    "jit": (None, True, False),
    **dict.fromkeys(("narrow_reduce", "reshard", "remat", "compile", "input_grads"), (True, False)),
}
_COUNTS = {"prefetch": 0, "microbatches": 1, "evaluate_first": 0, "seed": 0}


def checked_options(given: Mapping[str, Any]) -> Options:
    names = [field.name for field in dataclasses.fields(Options)]
    if unknown := [name for name in given if name not in names]:
        raise FshardError(
            f"compare has no option {listing(unknown)}. Its options are {', '.join(names)}."
        )
    return Options(**given)
