"""The time and memory that `fshard train` takes to get its data ready, at two sizes.

    python -m benchmarks.tokenizing [--mib 10 100] [--formats jsonl txt] [--model NAME]

Each measurement is on new processes, from reading the files to taking the first batch. Linux only.
It exits with 1 if a rank's peak grows by 100 MiB, if the time grows 1.2 times as fast as the data,
or if a second run does not reuse the cache.
"""

import argparse
import csv
import itertools
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import transformers

import fshard
from benchmarks import gauges
from benchmarks.report import MIB, markdown
from fshard.cli.train.data import batches
from fshard.cli.train.data.batches import arrange
from fshard.cli.train.data.dataset import DataFiles
from fshard.cli.train.data.tokenizer import from_transformers
from fshard.cli.train.logs import Display
from fshard.cli.train.tokenizing import tokenized

FORMATS = ("jsonl", "txt", "csv", "parquet", "chat.jsonl")
MOST_GROWTH, MOST_SLOWDOWN = 100 * MIB, 1.2
LENGTH, BATCH = 1024, 16


class Cost(NamedTuple):
    seconds: float
    peak: int
    reused: bool


def documents(nbytes: float) -> Iterator[str]:
    """Numbered pages of Python's help, over and over."""
    text = "\n".join(topics.values())
    pages = itertools.cycle(text[at : at + 2000] for at in range(0, len(text), 2000))
    for number, page in enumerate(pages):
        yield (document := f"Page {number}\n{page}")
        if (nbytes := nbytes - len(document.encode())) <= 0:
            return


def write(path: Path, kind: str, texts: Iterator[str]) -> None:
    if kind == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": list(texts)}), path, row_group_size=1000)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if kind == "txt":
            file.writelines(texts)
        elif kind == "csv":
            csv.writer(file).writerows(zip(itertools.chain(["text"], texts)))
        elif kind == "jsonl":
            file.writelines(json.dumps({"text": x}) + "\n" for x in texts)
        else:
            pairs = ({"prompt": x[:400], "completion": x[400:]} for x in texts)
            file.writelines(json.dumps(pair) + "\n" for pair in pairs)


def on_rank(mesh: fshard.Mesh, model: str, path: Path) -> Cost:
    tokenizer = from_transformers(model, transformers.AutoTokenizer.from_pretrained(model))
    os.environ["XDG_CACHE_HOME"] = str(path.parent)
    fshard.psum(0, mesh)  # All start together.
    gauges.forget_peak()
    began, display = time.perf_counter(), Display(speaks=False)
    data = tokenized(DataFiles((path,)), tokenizer, mesh, display, lambda: False)
    rows = arrange(data, None, LENGTH, display.warn, packed=True).training
    rows.take(batches.numbers_at(len(rows), BATCH, 0, 1))
    return Cost(time.perf_counter() - began, gauges.resident(), data.reused)


def measure(model: str, path: Path, ranks: int) -> Cost:
    seconds, peaks, reused = zip(*fshard.launch(on_rank, model, path, ranks=ranks), strict=True)
    return Cost(max(seconds), max(peaks), all(reused))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mib", type=float, nargs=2, default=[10, 100], help="of text, above 1")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:2])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    sizes = [f"{mib:g} MiB" for mib in options.mib]
    heads = ["Format", *(f"{x}: s" for x in sizes), "Ratio", *(f"{x}: peak, MiB" for x in sizes)]
    table, within = [[*heads, "Second run, s"], ["---"] + ["--:"] * 6], True
    for kind in options.formats:
        with tempfile.TemporaryDirectory() as scratch:
            costs = []
            for mib in options.mib:
                write(path := Path(scratch, f"{mib}.{kind}"), kind, documents(mib * MIB))
                costs.append(measure(options.model, path, options.ranks))
            (small, large), again = costs, measure(options.model, path, options.ranks)
        ratio = large.seconds / small.seconds
        within &= ratio <= MOST_SLOWDOWN * options.mib[1] / options.mib[0]
        within &= large.peak - small.peak < MOST_GROWTH and again.reused
        times = [f"{x:.1f}" for x in (small.seconds, large.seconds, ratio)]
        second = f"{again.seconds:.2f}" + ("" if again.reused else " (not reused)")
        table.append([kind, *times, *(f"{x.peak / MIB:.0f}" for x in costs), second])
    print(f"The tokenizer of {options.model}, on {options.ranks} ranks\n\n{markdown(table)}")
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
