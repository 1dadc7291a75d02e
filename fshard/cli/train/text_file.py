"""The lines of a file, which may be gzipped, in any encoding and with any line endings."""

import contextlib
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fshard.utils import FshardError

FORMATS = "text, JSON Lines, a JSON array, CSV or Parquet"
_GZIP = b"\x1f\x8b"


@dataclass
class TextFile:
    """`done` is the share of the file that `lines` has read."""

    path: Path
    encoding: str | None
    done: float = 0.0

    def lines(self, limit: int = -1) -> Iterator[str]:
        """Each line with its newline. One of more than `limit` characters comes in pieces."""
        number, at_start = 1, True
        try:
            with self._opened() as (raw, text):
                size = self.path.stat().st_size
                while line := text.readline(limit):
                    if "\0" in line:
                        raise self._unknown_format(number)
                    if at_start:  # Files that were joined with `cat` have a mark on each.
                        line = line.lstrip("\ufeff") if number == 1 else line.removeprefix("\ufeff")
                    self.done = raw.tell() / size
                    yield line
                    at_start = line.endswith("\n")
                    number += at_start
        except UnicodeDecodeError as error:
            if error.encoding == "utf-8" and (nul := error.object.find(b"\0")) >= 0:
                raise self._unknown_format(number + error.object[:nul].count(b"\n")) from error
            number += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise FshardError(
                f"Line {number} of {self.path} is not {(self.encoding or error.encoding).upper()} "
                f"text: it has the byte {error.object[error.start]:#04x}. Save the file as UTF-8, "
                "or name its encoding, as in --encoding cp1252."
            ) from error
        except (OSError, EOFError, UnicodeError, zlib.error) as error:
            raise unreadable(self.path, error) from error

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[io.BufferedReader, io.TextIOWrapper]]:
        with self.path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
            encoding = self.encoding or json.detect_encoding(data.peek(4)[:4])
            with io.TextIOWrapper(data, encoding) as text:
                yield raw, text

    def _unknown_format(self, line: int) -> FshardError:
        return FshardError(
            f"Line {line} of {self.path} has a NUL byte. If the file is text, remove that. "
            f"Otherwise its format is unknown. Save it as {FORMATS}."
        )


def unreadable(path: Path, error: Exception) -> FshardError:
    cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    return FshardError(f"Cannot read {path}: {cause}. Pass a whole, readable file of {FORMATS}.")
