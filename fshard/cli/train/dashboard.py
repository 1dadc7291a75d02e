"""A run's figures, for TensorBoard."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fshard.cli.train.extras import extra
from fshard.utils import FshardError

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
    library = extra("torch.utils.tensorboard", "--tensorboard")
    with _writing(folder):
        writer = library.SummaryWriter(folder, purge_step=done + 1, flush_secs=10)

    def log(step: int, figures: Mapping[str, float]) -> None:
        with _writing(folder):
            for name, x in figures.items():
                writer.add_scalar("eval/loss" if name == "eval_loss" else f"train/{name}", x, step)

    try:
        yield log
    finally:
        with contextlib.suppress(OSError):  # The run's own result matters more.
            writer.close()


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FshardError(
            f"Cannot write to {folder}: {error.strerror}. Pass --tensorboard a writable folder."
        ) from error
