"""TorchScript modules, which keep their tensors in C++ where a template cannot reach them."""

from typing import Any

import torch
from torch import nn

from fshard.utils import FshardError, torch_compat


class Scripted(nn.Module):
    """An ordinary module with the tensors and children of a scripted or traced one.

    Each call runs a replica of the original, which is given those tensors.
    """

    def __init__(self, original: Any) -> None:
        super().__init__()
        if torch_compat.module_hooks(original) or "prim::SetAttr" in torch_compat.script_code(
            original
        ):
            raise FshardError(
                f"The scripted module {original.original_name} has hooks or assigns to its "
                "attributes, which apply cannot follow. Pass it without torch.jit.script."
            )
        for ours, theirs in zip(*map(torch_compat.module_tables, (self, original)), strict=True):
            ours.update(theirs.items())
        self.training = original.training
        vars(self)["hollow"] = _hollow(original)

    def replica(self) -> Any:
        made = torch_compat.script_replica(vars(self)["hollow"])
        made.training = self.training
        for table in torch_compat.module_tables(self):
            for name, x in table.items():
                setattr(made, name, x.replica() if isinstance(x, Scripted) else x)
        return made

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Its fused kernels would read the memory of tensors that have none, as under jit.
        with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            return self.replica()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or any(name in x for x in torch_compat.module_tables(self)):
            return super().__getattr__(name)
        return getattr(self.replica(), name)


def _hollow(original: Any) -> Any:
    """A replica that keeps none of the original's tensors alive."""
    made = torch_compat.script_replica(original)
    for table in torch_compat.module_tables(original):
        for name, x in table.items():
            if x is not None:
                setattr(made, name, torch.empty(0) if torch.is_tensor(x) else _hollow(x))
    return made
