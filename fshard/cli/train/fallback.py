"""Calling a jitted function by its plan, or with lazy gathering if it has none."""

from collections.abc import Callable
from typing import Any

from fshard import Mesh
from fshard.distributed.consistency import all_gather_json
from fshard.utils import USE_LAZY, FshardError


class Caller:
    """Goes without `jit` if any rank cannot record the model, unless it has a `budget` to keep."""

    def __init__(self, mesh: Mesh, say: Callable[[str], None], *, budget: bool) -> None:
        self._mesh, self._say, self._budget = mesh, say, budget
        self._planned: dict[object, bool] = {}

    def __call__(self, jitted: Any, *args: Any) -> Any:
        if jitted not in self._planned:
            cause = self._refusal(jitted, args)
            if cause and self._budget:
                raise FshardError(_over_budget(cause))
            if cause and all(self._planned.values()):
                self._say(
                    "jit cannot record this model, so it runs with lazy gathering. "
                    f"The cause: {cause}"
                )
            self._planned[jitted] = not cause
        return (jitted if self._planned[jitted] else jitted.__wrapped__)(*args)

    def _refusal(self, jitted: Any, args: tuple[Any, ...]) -> str:
        """Why the first rank that has no plan has none."""
        cause = ""
        try:
            jitted.plan(*args)
        except Exception as error:  # If the fault is not jit's, it comes up again without it.
            cause = str(error).removesuffix(USE_LAZY).strip() or repr(error)
        return next(filter(None, all_gather_json(self._mesh, cause)), "")


def _over_budget(cause: str) -> str:
    if cause.startswith("No plan fits"):
        figures = cause.replace("memory=", "--memory ").partition(" Raise it")[0]
        return f"{figures} Raise it, or use --microbatches, --offload or more --ranks."
    return (
        f"--memory needs a plan, and jit cannot record this model. The cause: {cause} "
        "Leave out --memory, and save memory with --remat and --microbatches."
    )
