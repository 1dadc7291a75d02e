"""The lines of a file, which may be gzipped, in any encoding and with any line endings."""

import contextlib
import csv
import glob
import gzip
import io
import itertools
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fshard.cli.train.extras import extra
from fshard.utils.errors import FshardError, listing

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


# The records of a file in each format, one at a time, each with its place for error messages.


JSON, TABLES, PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
_BLOCK = 2**14
"""A text file is read about this many characters at a time."""
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20


class Record(NamedTuple):
    """`done` is the share of its file read so far. A `continued` text goes on in the next one."""

    where: str
    fields: dict[str, Any]
    done: float
    continued: bool = False


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def records(
    path: Path, encoding: str | None, keys: Sequence[str], *, tables: bool = True
) -> Iterator[Record]:
    """`keys` are the fields that matter, the text's first. Without `tables`, a CSV file is text."""
    if suffix(path) in PARQUET:
        return _parquet(path, keys)
    file = TextFile(path, encoding)
    start = _first_line(file, _BLOCK).lstrip()
    if suffix(path) in JSON:
        return (_json_array if start.startswith("[") else _json_lines)(file, keys[0])
    if start.startswith("{") and _is_json(_first_line(file).lstrip()):
        return _json_lines(file, keys[0])
    return _table(file, keys) if tables and suffix(path) in TABLES else _prose(file, keys[0])


def _first_line(file: TextFile, limit: int = -1) -> str:
    return next(filter(str.strip, file.lines(limit)), "")


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _prose(file: TextFile, field: str) -> Iterator[Record]:
    """One document, with no blank lines around it and one newline at its end."""
    lines, space, begun = file.lines(_BLOCK), "", False
    while block := list(itertools.islice(lines, 16)):
        text = space + "".join(block)
        body = text.rstrip()
        space = text[len(body) :]
        if body:
            body = body if begun else re.sub(r"\A\s*\n", "", body)
            yield Record(str(file.path), {field: body}, file.done, continued=True)
            begun = True
    if begun:
        yield Record(str(file.path), {field: "\n"}, 1.0)


def _json_lines(file: TextFile, field: str) -> Iterator[Record]:
    for number, line in enumerate(file.lines(), 1):
        if line.strip():
            where = f"Line {number} of {file.path}"
            yield _object(where, _parse(file, number, line.rstrip("\n"), field), file.done, field)


def _json_array(file: TextFile, field: str) -> Iterator[Record]:
    values = _parse(file, 1, "".join(file.lines()), field)
    for number, value in enumerate(values, 1):
        yield _object(f"Record {number} of {file.path}", value, number / len(values), field)


def _parse(file: TextFile, line: int, text: str, field: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FshardError(
            f"Line {line + error.lineno - 1} of {file.path} is not JSON ({error.msg}: column "
            f"{error.colno}). {_write_objects(field)}"
        ) from error
    except (ValueError, RecursionError) as error:
        raise FshardError(
            f"Line {line} of {file.path} cannot be read ({error}). {_write_objects(field)}"
        ) from error


def _object(where: str, value: Any, done: float, field: str) -> Record:
    if not isinstance(value, dict):
        raise FshardError(f"{where} is not a JSON object. {_write_objects(field)}")
    return Record(where, value, done)


def _write_objects(field: str) -> str:
    return f'Write objects such as {{"{field}": "..."}}, one on each line or all in one array.'


def _table(file: TextFile, keys: Sequence[str]) -> Iterator[Record]:
    if not _first_line(file):
        return
    csv.field_size_limit(sys.maxsize)
    name = _namer(keys)
    above, dialect = _find_header(file, keys, name)
    rows = csv.reader(itertools.islice(file.lines(), above, None), strict=True, **dialect)
    line = above + 1
    try:
        header = list(map(name, next(rows)))
        if twice := [key for key in keys if header.count(key) > 1]:
            raise FshardError(f'Line {line} of {file.path} has "{twice[0]}" twice. Rename one.')
        line = above + rows.line_num + 1
        for cells in rows:
            where, line = f"Line {line} of {file.path}", above + rows.line_num + 1
            if "".join(cells[len(header) :]).strip():
                raise FshardError(
                    f"{where} has {len(cells)} cells, and the header has {len(header)}. Put "
                    f"double quotes around a cell that holds {dialect['delimiter']!r}."
                )
            # Files that were joined repeat their header.
            if "".join(cells).strip() and list(map(name, cells)) != header:
                yield Record(where, dict(zip(header, cells, strict=False)), file.done)
    except csv.Error as error:
        raise FshardError(
            f"Line {line} of {file.path} begins a row that is not CSV ({error}). Put double "
            "quotes around the whole of a cell that holds any, and double those within it."
        ) from error


def _find_header(
    file: TextFile, keys: Sequence[str], name: Callable[[str], str]
) -> tuple[int, dict[str, Any]]:
    """How many lines are above the header, and the dialect in which it names one of `keys`."""
    seen: list[str] = []
    for above, line in enumerate(itertools.islice(file.lines(), _TITLE_ROWS)):
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in _DELIMITERS
        }
        for delimiter, cells in splits.items():
            if set(map(name, cells)) & set(keys) and (len(cells) > 1 or not seen):
                # A spreadsheet that has one column leaves the delimiters of others unquoted.
                dialect = {"delimiter": delimiter if len(cells) > 1 else "\x1f"}
                return above, dialect | {"skipinitialspace": f"{delimiter} " in line}
        filled = [[cell for cell in cells if cell.strip()] for cells in splits.values()]
        if all(filled):
            widest = max(filled, key=len)
            seen = widest if len(widest) > len(seen) else seen
            if len(widest) > 1:  # Not a title.
                break
    raise FshardError(
        f'The header of {file.path} has no "{keys[0]}"; it has {quoted(seen) or "no names"}. Name '
        "the column that holds the text with --field, and put the header in the first row."
    )


def _namer(keys: Sequence[str]) -> Callable[[str], str]:
    """Gives a column's name as `keys` has it, whatever its letter case and the space around it."""
    folded = {key.strip().casefold(): key for key in reversed(keys)}
    return lambda cell: folded.get(cell.strip().casefold(), cell)


def _parquet(path: Path, keys: Sequence[str]) -> Iterator[Record]:
    datasets, parquet = (extra(x, f"Reading {path}") for x in ("datasets", "pyarrow.parquet"))
    try:
        total, columns = parquet.read_metadata(path).num_rows, parquet.read_schema(path).names
        wanted = [column for column in columns if column in keys]
        # The other columns are not read, but their names help in an error.
        names = dict.fromkeys(columns)
        rows = datasets.IterableDataset.from_parquet(
            glob.escape(str(path.absolute())), columns=wanted or columns[:1], batch_size=256
        )
        for number, row in enumerate(rows, 1):
            yield Record(f"Row {number} of {path}", names | row, number / total)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


def quoted(names: Sequence[str] | dict[str, Any]) -> str:
    return listing(json.dumps(name[:40], ensure_ascii=False) for name in names)
