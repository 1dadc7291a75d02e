"""The memory that QLoRA needs for Llama-3, by `fshard plan`. No weights are read.

python -m benchmarks.qlora [--cases 8B:1:7.4 70B:2:0]

A case is a model, a number of cards, and a budget in GiB. A budget of 0 asks for the least.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import report
from benchmarks.planning import LLAMAS, llama_config

GIB = 2**30


def planned(model: str, cards: str, memory: str) -> dict[str, str]:
    """Each card has 2 x 2,048 tokens, and every linear layer has adapters of rank 8."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama_config(*LLAMAS[model][0])))
        command = [sys.executable, "-m", "fshard", "plan", f"--model={folder}", "--json"]
        command += ["--lora=8", "--quantize=nf4", "--remat", "--batch=2", "--length=2048"]
        command += [f"--ranks={cards}", f"--memory={memory}GiB"]
        command += [] if float(memory) else ["--prefetch=0", "--keep-bytes=0"]
        found = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    return {
        "Model": model,
        "Cards": cards,
        "Budget, GiB": memory if float(memory) else "the least",
        "Fits": ("yes" if found["fits"] else "no") if float(memory) else "",
        "Needs, GiB": f"{found['plan']['budget']['needs'] / GIB:.2f}",
        "Of it the base": f"{found['peak_by_kind']['frozen'] / GIB:.2f}",
        "Estimated step, s": f"{found['estimate']['seconds']:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    cases = ["8B:1:7.4", "70B:2:0"]
    parser.add_argument("--cases", nargs="+", default=cases, metavar="MODEL:CARDS:GIB")
    rows = [planned(*case.split(":")) for case in parser.parse_args().cases]
    heads = list(rows[0])
    print(report.markdown([heads, ["--:"] * len(heads), *(list(row.values()) for row in rows)]))


if __name__ == "__main__":
    main()
