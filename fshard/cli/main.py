"""The entry point. Each command has a module with `add_arguments(parser)` and `run(options)`."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from fshard.distributed.job.environment import local_rank
from fshard.utils.errors import FshardError, PeerLostError, RankError

_COMMANDS = {
    "train": "train a language model on text or conversations",
    "diff": "train a model with fshard and with a peer, and compare them",
    "plan": "plan a training step for any number of ranks, with no weights and no processes",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="fshard", description="Fully sharded training.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if words[:1] == [name]:
            module = importlib.import_module(f"fshard.cli.{name}.command")
            module.add_arguments(command)
    options = parser.parse_args(words)
    try:
        status: int = module.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # As in `fshard plan | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except FshardError as error:
        if isinstance(error, RankError) and error.terminated:
            return 128 + signal.SIGTERM
        # Under a launcher each rank gets here with the same error, unless one has gone.
        if not local_rank() or isinstance(error, PeerLostError):
            brief = error.brief if isinstance(error, RankError) else None
            print(f"fshard: {brief or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
