"""Checks of values on a GPU, which a backward pass reads all at once.

Reading one makes the host wait for the GPU, which then idles until the host has caught up. So they
are read when the pass ends, or sooner if its gradients are about to reach other ranks.
"""

import weakref

import torch
from torch import Tensor

from fshard.utils import torch_compat


class _Checks(list[tuple[Tensor, Exception]]):
    def read(self) -> None:
        checks, self[:] = list(self), []
        with torch_compat.no_transforms(), torch_compat.no_dispatch_modes():
            flags = torch.stack([flag for flag, _ in checks]).tolist() if checks else []
        if any(flags):
            raise checks[flags.index(True)][1]


_by_pass: "weakref.WeakValueDictionary[int, _Checks]" = weakref.WeakValueDictionary()


def raise_if(flag: Tensor | bool, error: Exception) -> None:
    if not isinstance(flag, Tensor) or flag.is_cpu or not torch_compat.in_backward():
        if flag:
            raise error
        return
    if (checks := _by_pass.get(task := torch_compat.graph_task_id())) is None:
        checks = _by_pass[task] = _Checks()
        torch_compat.queue_callback(checks.read)
    checks.append((flag, error))


def read_checks() -> None:
    """Raises now what the running backward pass would raise at its end."""
    if checks := _by_pass.get(torch_compat.graph_task_id()):
        checks.read()
