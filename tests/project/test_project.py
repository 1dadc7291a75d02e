"""Rules about the source: one-way imports, and private torch names in one place."""

import ast
import re
from pathlib import Path

import pytest
import torch

import fshard
from fshard.utils import torch_compat

from support.oracle import refused

PACKAGE = Path(fshard.__file__).parent
FILES = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "transforms").glob("*.py")})
LEVELS = {"core": 0, "tree": 1, "plan": 1, "transforms": 2, "testing": 4, "cli": 5}
LEVELS |= {"optim": 3, "checkpoint": 3, "interop": 3, "__init__": 4, "__main__": 5}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    assert {file.parent.name for file in FILES} >= {"core", "transforms", "cli"}
    for file in FILES:
        level = LEVELS[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for name in imported(file):
            top, part, *_ = *name.split("."), "__init__"
            assert top != "fshard" or LEVELS.get(part, 4) <= level, f"{file} imports {name}"


def test_private_torch_names_stay_in_one_module():
    for file in FILES:
        if file.name != "private.py":
            text = "\n".join([file.read_text(), *imported(file)])
            names = re.findall(r"\btorch(?:\.\w+)*?\._(?!_)\w+", text)
            assert all(name.startswith("torch.ops.") for name in names), (file, names)


@pytest.mark.parametrize("name", torch_compat.NAMES)
def test_a_private_name_exists_and_is_used(name):
    assert torch_compat.lookup(name) is not None
    use = re.compile(rf'(private|_self)\.{name}\b|lookup\("{name}"\)')
    assert any(use.search(file.read_text()) for file in FILES)


def test_a_private_name_that_has_gone_gives_a_clear_error(monkeypatch):
    monkeypatch.delattr(torch, "_fused_adamw_")
    monkeypatch.delitem(vars(torch_compat), "fused_adamw_", raising=False)
    adamw, w = fshard.optim.adamw(), torch.ones(1)
    with refused("torch._fused_adamw_", "version"):
        adamw.step(w, w, adamw.init(w))
