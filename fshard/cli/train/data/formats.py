"""The records of a data file in each format, one at a time, each with its place for messages."""

import csv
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

from fshard import FshardError
from fshard.cli.train.messages import first_few, require

FORMATS = "text, JSON Lines, a JSON array, CSV or Parquet"
JSON, TABLES, PARQUET = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv"), (".parquet",)
_GZIP = b"\x1f\x8b"
_BLOCK = 2**14
"""A text file is read about this many characters at a time."""
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 20


@dataclass
class TextFile:
    """`done` is the share of the file that `lines` has read."""

    path: Path
    encoding: str | None
    done: float = 0.0

    def lines(self, limit: int = -1) -> Iterator[str]:
        """Each line with its newline. One of more than `limit` characters comes in pieces."""
        try:
            with self.path.open("rb") as raw:
                data = gzip.GzipFile(fileobj=raw) if raw.peek().startswith(_GZIP) else raw
                size = self.path.stat().st_size
                encoding = self.encoding or json.detect_encoding(data.peek(4))
                with io.TextIOWrapper(data, encoding) as text:
                    while line := text.readline(limit):
                        self.done = raw.tell() / size
                        yield line.removeprefix("\ufeff")  # Joined files have a BOM each.
        except UnicodeError as error:
            raise FshardError(
                f"Cannot decode {self.path}: {error}. Save it in UTF-8, as {FORMATS}, or name its "
                "encoding, as in --encoding cp1252."
            ) from error
        except (OSError, EOFError, zlib.error) as error:
            raise unreadable(self.path, error) from error


def unreadable(path: Path, error: Exception) -> FshardError:
    cause = getattr(error, "strerror", None) or str(error).rstrip(".")
    return FshardError(f"Cannot read {path}: {cause}. Pass a whole, readable file of {FORMATS}.")


class Record(NamedTuple):
    """`done` is the share of its file read so far. A `continued` text goes on in the next one."""

    where: str
    fields: dict[str, Any]
    done: float
    continued: bool = False


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def records(path: Path, encoding: str | None, keys: Sequence[str]) -> Iterator[Record]:
    """`keys` are the fields that matter, the text's first."""
    if suffix(path) in PARQUET:
        return _parquet(path, keys)
    file = TextFile(path, encoding)
    start = _first_line(file, _BLOCK).lstrip()
    if suffix(path) in JSON:
        return (_json_array if start.startswith("[") else _json_lines)(file, keys[0])
    if start.startswith("{") and _is_json(_first_line(file).lstrip()):
        return _json_lines(file, keys[0])
    return _table(file, keys) if suffix(path) in TABLES else _prose(file, keys[0])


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
        "the column that holds the text with --field, and put the header in the first row. To "
        "read the file as plain text, rename it to .txt."
    )


def _namer(keys: Sequence[str]) -> Callable[[str], str]:
    """Gives a column's name as `keys` has it, whatever its letter case and the space around it."""
    folded = {key.strip().casefold(): key for key in reversed(keys)}
    return lambda cell: folded.get(cell.strip().casefold(), cell)


def _parquet(path: Path, keys: Sequence[str]) -> Iterator[Record]:
    parquet = require("pyarrow.parquet", f"Reading {path}")
    try:
        with path.open("rb") as raw, parquet.ParquetFile(raw) as file:
            # The other columns are not read, but their names help in an error.
            names = dict.fromkeys(file.schema_arrow.names)
            wanted = [name for name in names if name in keys] or list(names)[:1]
            batches = file.iter_batches(256, columns=wanted)
            for number, row in enumerate((row for x in batches for row in x.to_pylist()), 1):
                yield Record(
                    f"Row {number} of {path}", names | row, number / file.metadata.num_rows
                )
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


def quoted(names: Sequence[str] | dict[str, Any]) -> str:
    return first_few(json.dumps(name[:40], ensure_ascii=False) for name in names)
