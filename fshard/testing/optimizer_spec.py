"""A user's `torch.optim` optimizer, described so that the other sides can have its twin."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fshard import optim

_KERNEL_CHOICES = ("params", "param_names", "foreach", "fused", "capturable")
_LEFT_OUT = "left out"


@dataclass(frozen=True)
class OptimizerSpec:
    """Its class and, for each parameter group, the weights' names and the present settings."""

    cls: type[torch.optim.Optimizer]
    names: Sequence[Sequence[str]]
    settings: Sequence[Mapping[str, Any]]

    @staticmethod
    def of(optimizer: torch.optim.Optimizer, names: Sequence[Sequence[str]]) -> "OptimizerSpec":
        settings = [
            {key: _plain(x) for key, x in group.items() if key not in _KERNEL_CHOICES}
            for group in optimizer.param_groups
        ]
        return OptimizerSpec(type(optimizer), names, settings)

    def for_torch(self, weights: Mapping[str, Tensor]) -> torch.optim.Optimizer:
        groups = [
            {"params": [weights[name] for name in names], **settings}
            for names, settings in zip(self.names, self.settings, strict=True)
        ]
        return self.cls(groups, **self._keywords(self.settings[0]))

    def for_fshard(self) -> optim.Optimizer:
        labels = {name: str(i) for i, names in enumerate(self.names) for name in names}
        groups = {
            str(i): optim.from_torch(self.cls, **self._keywords(settings))
            for i, settings in enumerate(self.settings)
        }
        groups[_LEFT_OUT] = optim.sgd(0)
        return optim.partition(groups, lambda path, _: labels.get(path, _LEFT_OUT))

    def _keywords(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Schedulers, and some classes, add settings that no constructor takes."""
        taken = inspect.signature(self.cls).parameters
        return {name: x for name, x in settings.items() if name in taken}


def _plain(x: Any) -> Any:
    if isinstance(x, tuple | list):
        return tuple(map(_plain, x))
    return x.item() if isinstance(x, Tensor) and x.numel() == 1 else x
