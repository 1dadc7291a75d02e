"""Runs the Python blocks of each page, joined, on two ranks."""

import contextlib
import re
import subprocess
import sys

import pytest

from support.pool import on_both, slow_except
from support.training import ROOT, python_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CONTRIBUTING.md"]
WITH_CODE = [page for page in PAGES if python_blocks(page)]


@pytest.mark.parametrize("page", slow_except(WITH_CODE, PAGES[0]), ids=lambda page: page.name)
@on_both(2)
def test_the_code_on_a_page_runs(mesh, page, tmp_path):
    scope = {"mesh": mesh, "__name__": "page"}
    with contextlib.chdir(tmp_path):
        exec(compile("\n".join(python_blocks(page)), str(page), "exec"), scope)
        if "main" in scope:
            scope["main"](mesh)


@pytest.mark.slow
def test_the_page_for_researchers_passes_under_pytest(tmp_path):
    (tmp_path / "test_layer.py").write_text("\n".join(python_blocks(ROOT / "docs/research.md")))
    command = [sys.executable, "-m", "pytest", "test_layer.py"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "4 passed" in ended.stdout, ended.stdout


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    linked = {
        page: {
            (page.parent / target).resolve()
            for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
        }
        for page in PAGES
    }
    assert [path for paths in linked.values() for path in paths if not path.exists()] == []
    assert set(PAGES[1:]) <= linked[PAGES[0]]
