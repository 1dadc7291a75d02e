"""What `fshard train` shows: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import os
import textwrap
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

_MARGIN = 10
"""The width of the column of labels."""
_QUIET = 10
"""Seconds between the lines that stand in for a bar while tokenizing."""


def erase_bar() -> None:
    """Clears the line on which a rank that was killed has left its bar."""
    if Console().is_interactive:
        print("\r\x1b[K", end="", flush=True)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Nobody is reading any more, which is no reason to lose a run."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Display:
    """Shows nothing unless `speaks`, which is true of one rank."""

    def __init__(self, speaks: bool) -> None:
        self._console = _Console(quiet=not speaks, highlight=False, soft_wrap=True)

    def say(self, label: str, text: str, *, style: str = "bold cyan") -> None:
        text = text.encode(self._console.encoding, "replace").decode(self._console.encoding)
        self._console.print(Text.assemble((f"{label} ".ljust(_MARGIN), style), text))

    def warn(self, label: str, text: str) -> None:
        self.say(label, text, style="bold yellow")

    def quote(self, label: str, text: str) -> None:
        """Generated text, which may hold any control character."""
        text = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
        width = max(20, min(self._console.width, 100) - _MARGIN)
        lines = [part for line in text.split("\n") for part in textwrap.wrap(line, width)]
        for i, line in enumerate(lines):
            self.say("" if i else label, line)

    @contextlib.contextmanager
    def steps(self, first: int, last: int) -> Iterator[Callable[[int, float, float], None]]:
        """Gives a function to call with each step's number, loss and tokens per second."""
        progress = self._bar("{task.completed}/{task.total}")
        task = progress.add_task("planning the step", total=last, completed=first - 1)
        every = min(100, max(1, last // 10))

        def show(step: int, loss: float, speed: float) -> None:
            figures = f"loss {loss:.4f}  {speed:,.0f} tokens/s"
            progress.update(task, completed=step, description=figures, refresh=True)
            if step in (first, last) or step % every == 0:
                self.say(f"step {step}", figures, style="dim")

        with self._showing(progress):
            yield show

    @contextlib.contextmanager
    def tokenizing(self) -> Iterator[Callable[[float], None]]:
        """Gives a function to call with the share that is done."""
        progress, said = self._bar("tokens"), time.monotonic()
        task = progress.add_task("", total=1)

        def show(share: float) -> None:
            nonlocal said
            progress.update(task, completed=share, description=f"{share:.0%}", refresh=True)
            if progress.disable and time.monotonic() > said + _QUIET:
                self.say("tokens", f"{share:.0%} of the data is read", style="dim")
                said = time.monotonic()

        with self._showing(progress):
            yield show

    def _bar(self, label: str) -> Progress:
        return Progress(
            TextColumn(label, "bold", table_column=Column(min_width=_MARGIN - 1, no_wrap=True)),
            BarColumn(30),
            TextColumn("{task.description}"),
            TimeRemainingColumn(compact=True),
            console=self._console,
            auto_refresh=False,
            transient=True,
            disable=not self._console.is_interactive or self._console.quiet,
        )

    @contextlib.contextmanager
    def _showing(self, progress: Progress) -> Iterator[None]:
        with contextlib.nullcontext() if progress.disable else progress:
            self._console.show_cursor()  # A rank that is killed could not bring it back.
            yield
