"""The checkpoints of `fshard train`, which are written while it trains."""

import contextlib

from fshard import Mesh
from fshard.cli.train import run_dir
from fshard.cli.train.config import Settings
from fshard.cli.train.progress import Display
from fshard.cli.train.step import State
from fshard.distributed import all_or_none
from fshard.distributed.background import Pending, is_done
from fshard.distributed.consistency import on_any_rank


class Saver:
    """Has one save under way at most. Every rank calls each method."""

    def __init__(self, mesh: Mesh, settings: Settings, display: Display) -> None:
        self._mesh, self._display = mesh, display
        self._out, self._keep = settings.out, settings.keep
        self._pending: tuple[Pending, int] | None = None

    def start(self, state: State, step: int) -> None:
        assert self._out is not None
        self.finish()
        with all_or_none(self._mesh, "keeping a checkpoint"):
            if self._mesh.rank == 0 and (self._keep or 1) > 1:
                run_dir.set_aside(self._out)
        self._pending = run_dir.save(self._out, state, step), step

    def poll(self) -> None:
        """Reports a save that has ended, so that a full disk stops the run at once."""
        if self._pending and not on_any_rank(self._mesh, "a save", not is_done(self._pending[0])):
            self.finish()

    def finish(self) -> None:
        if self._pending is None or self._out is None:
            return
        (pending, step), self._pending = self._pending, None
        pending.wait()
        with all_or_none(self._mesh, "removing old checkpoints"):
            if self._mesh.rank == 0 and self._keep:
                run_dir.prune(self._out, self._keep)
        self._display.say("saved", f"step {step} in {self._out}", style="green")

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        """A run that fails keeps its folder locked until its last save has ended."""
        with contextlib.suppress(Exception):
            if self._pending is not None:
                self._pending[0].wait()
