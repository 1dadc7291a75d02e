"""Rules about the source: one-way imports, and private names in one place."""

import ast
import graphlib
import re
import tomllib
from pathlib import Path

import torch
import transformers

import fshard
from fshard.interop.hf import compat
from fshard.utils import torch_compat

from support.oracle import refused
from support.training import ROOT

PACKAGE = Path(fshard.__file__).parent
FILES = sorted({*PACKAGE.rglob("*.py"), *(PACKAGE / "transforms").glob("*.py")})
MODULES = {
    ".".join(("fshard", *file.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(
        ".__init__"
    ): file
    for file in FILES
}
LAYERS = [
    *(["utils"], ["core"], ["distributed"], ["sharding"], ["plan.ir"], ["plan.attention"]),
    *(["plan.analysis", "plan.schedule", "plan.experimental"], ["plan.trace"]),
    *(["plan.passes"], ["plan.runtime"], ["plan.report"]),
    *(["plan", "lazy", "tree", "_pickle_compat"], ["transforms"]),
    *(["optim", "checkpoint"], ["interop"], ["testing"], [""], ["cli"], ["__main__"]),
]


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imported_modules(file):
    ours = (name for name in imported(file) if name.split(".")[0] == "fshard")
    return {name if name in MODULES else name.rpartition(".")[0] for name in ours}


def layer(module):
    """The number of a module's layer, and its part of that layer."""
    path = module.split(".")[1:]
    for part in (".".join(path[:2]), ".".join(path[:1])):
        for number, parts in enumerate(LAYERS):
            if part in parts:
                return number, part
    raise AssertionError(f"{module} is in no layer")


def test_imports_run_one_way_and_form_no_cycle():
    graph = {module: imported_modules(file) for module, file in MODULES.items()}
    assert {layer(module)[1] for module in graph} == {part for parts in LAYERS for part in parts}
    for module, others in graph.items():
        for other in others:
            below = layer(other)[0] < layer(module)[0] or layer(other) == layer(module)
            assert below, f"{module} imports {other}"
    graphlib.TopologicalSorter(graph).prepare()


def test_tests_never_import_each_other():
    files = list((ROOT / "tests").rglob("*.py"))
    assert len(files) > 40
    assert [
        (f.name, name) for f in files for name in imported(f) if re.search(r"(^|\.)test_", name)
    ] == []


def test_the_package_lists_every_folder_and_imports_every_dependency():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    folders = {module for module, file in MODULES.items() if file.name == "__init__.py"}
    assert set(settings["tool"]["setuptools"]["packages"]) == folders
    used = {name.split(".")[0] for file in FILES for name in imported(file)}
    assert {re.split("[>=]", x)[0] for x in settings["project"]["dependencies"]} <= used


def test_private_torch_names_stay_in_one_module():
    for file in FILES:
        if file.name != "torch_compat.py":
            text = "\n".join([file.read_text(), *imported(file)])
            names = re.findall(r"\btorch(?:\.\w+)*?\._(?!_)\w+", text)
            assert all(name.startswith("torch.ops.") for name in names), (file, names)


def test_private_transformers_names_stay_in_one_module():
    members = "|".join(x for x in dir(transformers.PreTrainedModel) if re.match("_[a-z]", x))
    private = re.compile(rf"(?<!self)[.\"]({members})\b|core_model_loading|conversion_mapping")
    users = [file for file in FILES if {"hf", "cli"} & set(file.parts)]
    assert [file.name for file in users if private.search(file.read_text())] == ["compat.py"]


def test_private_transformers_names_exist_or_give_a_clear_error(monkeypatch):
    model = transformers.GPT2Model(transformers.GPT2Config(n_embd=4, n_layer=1, n_head=1))
    for name in compat.OF_MODELS:
        compat.of(model, name)
        with refused(compat.OF_MODELS[name], "version"):
            compat.of(object(), name)
    assert all(callable(getattr(compat, name)) for name in compat.OF_LOADING)
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with refused("rename_source_key", "version"):
        compat.rename_key  # noqa: B018


def test_the_guard_on_jacobians_fails_loudly_if_torch_renames_what_it_looks_for(monkeypatch):
    w = fshard.shard(torch.ones(2), fshard.abstract_mesh({"shard": 2}))
    monkeypatch.setattr(torch_compat, "jacfwd", lambda: None)
    torch_compat._basis_builders.cache_clear()
    with refused("wrapper_fn", "version"):
        torch.utils._pytree.tree_map(torch.neg, w)


def test_every_private_torch_name_exists_and_is_used():
    source = "\n".join(file.read_text() for file in FILES)
    used = re.findall(r'(?:torch_compat\.|_self\.|lookup\(")(\w+)', source)
    assert set(torch_compat.NAMES) - set(used) == set()
    for name in torch_compat.NAMES:
        torch_compat.lookup(name)


def test_a_private_name_that_has_gone_gives_a_clear_error(monkeypatch):
    monkeypatch.delattr(torch, "_fused_adamw_")
    monkeypatch.delitem(vars(torch_compat), "fused_adamw_", raising=False)
    adamw, w = fshard.optim.adamw(), torch.ones(1)
    with refused("torch._fused_adamw_", "version"):
        adamw.step(w, w, adamw.init(w))
