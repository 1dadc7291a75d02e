"""Types for the commands' flags."""

import argparse
import contextlib
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def number(kind: type, least: int, *, below: float = math.inf) -> Callable[[str], Any]:
    def parse(word: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(word) < below:
                return kind(word)
        what = "a whole number" if kind is int else "a number"
        limit = "" if below == math.inf else f" and less than {below}"
        raise argparse.ArgumentTypeError(f"{word!r} is not {what}, {least} or more{limit}")

    return parse


positive = number(int, 1)


def nbytes(word: str) -> float:
    found = re.fullmatch(r"(inf|\d+\.?\d*(?:e\d\d?)?) *(?:([kmgt])(i?))?b?", word.strip().lower())
    if not found:
        raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 4096, 80GB, 4MiB or inf")
    number, prefix, binary = found.groups()
    amount = float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    return int(amount) if prefix and math.isfinite(amount) else float(amount)


def path(word: str) -> Path:
    if "://" in word:
        raise argparse.ArgumentTypeError(f"{word!r} is a URL. Pass a file or folder.")
    return Path(os.path.expanduser(word))


def encoding(name: str) -> str:
    try:
        "text".encode(name)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"{name!r} is not an encoding, such as cp1252") from None
    return name
