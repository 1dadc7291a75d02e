"""Calling a jitted function by its plan, or with lazy gathering if it has none."""

from collections.abc import Callable
from typing import Any

from fshard import Mesh
from fshard.distributed.consistency import all_gather_json
from fshard.distributed.failure import all_or_none
from fshard.utils import CannotRecordError, FshardError

_OVER_BUDGET = "Raise it, or use --microbatches, --offload or more --ranks."


class Caller:
    """Goes without `jit` if any rank cannot record the model, unless it has a `budget` to keep."""

    def __init__(self, mesh: Mesh, say: Callable[[str], None], *, budget: bool) -> None:
        self._mesh, self._say, self._budget = mesh, say, budget
        self._planned: dict[object, bool] = {}

    def __call__(self, jitted: Any, *args: Any) -> Any:
        if jitted not in self._planned:
            cause = self._refusal(jitted, args)
            if cause and self._budget:
                raise FshardError(
                    f"--memory needs a plan, and jit cannot record this model. The cause: {cause} "
                    "Leave out --memory, and save memory with --remat and --microbatches."
                )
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
        with all_or_none(self._mesh, "planning"):
            try:
                jitted.plan(*args)
            except CannotRecordError as error:
                cause = error.cause
            except RuntimeError as error:  # A fake kernel may refuse what the real one takes.
                cause = repr(error)
            except FshardError as error:
                if str(error).startswith("No plan fits"):
                    figures = str(error).replace("memory=", "--memory ").partition(" Raise ")[0]
                    error.args = (f"{figures} {_OVER_BUDGET}",)
                raise
        return next(filter(None, all_gather_json(self._mesh, cause)), "")
