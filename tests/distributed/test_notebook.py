"""`launch` and `Plan` in a real Jupyter kernel, and `launch` of a closure."""

import ast
import os
import sys
from xml.etree import ElementTree

import pytest
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

import fshard

from support.training import ROOT, python_blocks


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Runs code in one kernel. Returns what it printed, and its value or error as displayed."""
    folder = tmp_path_factory.mktemp("kernel")
    start = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]

    class Manager(KernelManager):
        kernel_spec = KernelSpec(argv=start, language="python")

    manager = Manager(transport="ipc", connection_file=str(folder / "k.json"))
    # Under pytest, a kernel would not pass on what its child processes print.
    env = {name: x for name, x in os.environ.items() if name != "PYTEST_CURRENT_TEST"}
    manager.start_kernel(cwd=folder, env=env | {"IPYTHONDIR": str(folder)})
    client = manager.client()

    def run(code):
        messages = []
        client.execute_interactive(code, timeout=240, output_hook=messages.append)
        contents = [message["content"] for message in messages]
        shown = next((x.get("data", x) for x in contents if "data" in x or "ename" in x), None)
        return "".join(x["text"] for x in contents if x.get("name") == "stdout"), shown

    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.slow
def test_the_readmes_example_trains(cell):
    printed, error = cell(python_blocks(ROOT / "README.md")[0])
    assert error is None
    first, second = ast.literal_eval(printed)
    assert first == second < 1e-2


def test_a_plan_shows_its_picture(cell):
    _, shown = cell("""
import torch, fshard
w = fshard.shard(torch.ones(4), fshard.abstract_mesh({"shard": 2}))
fshard.jit(fshard.fsdp(torch.sum)).plan(w)
""")
    assert ElementTree.fromstring(shown["image/svg+xml"]).tag.endswith("svg")
    assert "all_gather" in shown["text/plain"]


CLASSES = """
import dataclasses, time, fshard

unit = 1

@dataclasses.dataclass
class Total:
    value: int

    def scaled(self):
        return self.value * unit

def add(mesh, start):
    print(f"hello from {mesh.rank}\\n", end="")
    time.sleep(1)
    return Total(start.scaled() + fshard.psum(mesh.rank, mesh).item())

totals = fshard.launch(add, Total(10), ranks=2)
unit = 2
totals == [Total(11)] * 2, totals[0].scaled()
"""


@pytest.mark.slow
def test_a_cells_classes_go_both_ways_and_its_ranks_print_there(cell):
    printed, shown = cell(CLASSES)
    assert shown == {"text/plain": "(True, 22)"}
    assert sorted(printed.splitlines()) == ["hello from 0", "hello from 1"]


@pytest.mark.slow
def test_a_ranks_traceback_quotes_the_cell(cell):
    cell("import fshard\ndef fail(mesh):\n    return 1 / mesh.rank")
    _, error = cell("fshard.launch(fail)")
    assert "return 1 / mesh.rank" in error["evalue"] and "ZeroDivisionError" in error["evalue"]


@pytest.mark.slow
def test_the_file_of_an_editors_interactive_window_is_not_run_again(cell):
    cell("import fshard\n__file__ = 'cells.py'\nopen(__file__, 'w').write('1 / 0')")
    _, shown = cell("fshard.launch(lambda mesh: mesh.size), globals().pop('__file__')")
    assert shown == {"text/plain": "([1], 'cells.py')"}


@pytest.mark.slow
def test_a_closure_is_launched():
    offset = 5
    assert fshard.launch(lambda mesh: mesh.rank + offset, ranks=2) == [5, 6]
