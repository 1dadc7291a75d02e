"""Where `fshard train` reports: the terminal, the metrics file and TensorBoard."""

import contextlib
import io
import json
import math
import os
import re
import textwrap
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from fshard import FshardError
from fshard.cli.train.messages import require, writing

# The terminal: a live bar, or plain lines if the output is piped.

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


# The metrics file: JSON Lines, with one row for each step, however often the run is resumed.


_BEGINNING = b'{"step": '
_ROW = re.compile(_BEGINNING + rb'[0-9]+(, "loss": .*"tokens_per_second"|[^\n]*\Z)')
"""A row of ours, perhaps cut short."""
_OTHER_FILE = "Pass --metrics a writable file."


def check_ours(path: Path, kept: int | None) -> None:
    """Raises if `rewind` would erase something else: any rows after step `kept`, if it is given."""
    with contextlib.suppress(OSError), path.open("rb") if path.is_file() else io.BytesIO() as file:
        start = file.readline(1000)
        if not (_BEGINNING.startswith(start) or _ROW.match(start)):
            raise FshardError(f"{path} holds something other than metrics. Name another --metrics.")
        if start and kept is not None:
            file.seek(_end_of(path, kept))
            if file.readline().endswith(b"\n"):
                raise FshardError(
                    f"{path} holds the metrics of another run, which this one would erase. Name "
                    "another --metrics, or remove that file."
                )


def rewind(path: Path, step: int) -> None:
    """Drops the rows after `step`, which a resumed run is about to write again."""
    with writing(path, _OTHER_FILE):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        if path.is_file():
            os.truncate(path, _end_of(path, step))


def append(path: Path, row: Mapping[str, float]) -> None:
    # JSON has no NaN.
    line = json.dumps({name: x if math.isfinite(x) else None for name, x in row.items()})
    with writing(path, _OTHER_FILE), path.open("a") as file:
        file.write(line + "\n")


def _end_of(path: Path, step: int) -> int:
    """The offset just after the row of `step`."""
    end = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            end += len(line)
    return end


# TensorBoard.


Log = Callable[[int, Mapping[str, float]], None]


def check_unused(folder: Path) -> None:
    if any(folder.glob("events.out.tfevents.*")):
        raise FshardError(
            f"{folder} holds the logs of another run, which this one would hide. Name another "
            "--tensorboard, such as a folder within it."
        )


@contextlib.contextmanager
def logging_to(folder: Path | None, done: int) -> Iterator[Log]:
    """Gives a function that logs a step's figures. Those of steps after `done` are replaced."""
    if folder is None:
        yield lambda step, figures: None
        return
    library = require("torch.utils.tensorboard", "--tensorboard")
    remedy = "Pass --tensorboard a writable folder."
    with writing(folder, remedy):
        writer = library.SummaryWriter(folder, purge_step=done + 1, flush_secs=10)

    def log(step: int, figures: Mapping[str, float]) -> None:
        with writing(folder, remedy):
            for name, x in figures.items():
                writer.add_scalar("eval/loss" if name == "eval_loss" else f"train/{name}", x, step)

    try:
        yield log
    finally:
        with contextlib.suppress(OSError):  # The run's own result matters more.
            writer.close()
