"""What was written for earlier releases, and by them. The fixtures must never be edited."""

import contextlib
import runpy
import shutil

import pytest
import torch

import fshard

from support.oracle import close
from support.pool import on, slow, slow_except
from support.training import ROOT, SHORT, on_pool, on_rank, python_blocks

RELEASED = ROOT / "tests" / "fixtures" / "released"


@pytest.mark.parametrize("page", ["laws", "transforms"])
@on(2)
def test_its_pages_run(mesh, page, tmp_path):
    code = "\n".join(python_blocks(RELEASED / "programs" / f"{page}.md"))
    assert "fshard." in code
    with contextlib.chdir(tmp_path):
        exec(code, {"mesh": mesh})


@on(2)
def test_its_examples_run(mesh):
    def result(name):
        return runpy.run_path(RELEASED / "programs" / f"{name}.py")["main"](mesh)

    losses = result("functional_loop")
    assert losses[-1] < losses[0] / 2
    assert all(grad.any() for grad in result("per_sample_clipping").values())


@pytest.mark.parametrize("world", slow_except([2, 3], 2))
def test_its_run_of_fshard_train_resumes_with_the_losses_that_it_would_have_had(world, tmp_path):
    out = shutil.copytree(RELEASED / "run", tmp_path / "run")
    words = [*SHORT, "--width", 4, "--layers", 1, "--heads", 2, "--data", RELEASED / "data.txt"]
    result = on_pool(world, tmp_path / "metrics", *words, "--steps", 4, "--out", out, "--resume")
    assert result.status == 0 and [row["step"] for row in result.rows] == [3, 4]
    assert result.losses == pytest.approx([5.516180992126465, 5.488059043884277], rel=1e-6)


def within(mesh, folder, *words):
    with contextlib.chdir(folder):
        return on_rank(mesh, *words)


@pytest.mark.parametrize("world", [2, slow(3)])
def test_a_run_of_version_2_resumes_at_the_length_that_was_then_the_default(world, tmp_path):
    folder = shutil.copytree(RELEASED / "run-2", tmp_path / "copy")
    words = "--model model --data chats.jsonl --batch 4 --lr 0.01 --warmup 0 --sample 0 --out run"
    flags = [*words.split(), "--steps", 4, "--resume"]
    result = on_pool(world, folder / "metrics.jsonl", folder, *flags, body=within)
    assert result.status == 0 and "4 x 96 tokens" in result.output and "2 are cut" in result.output
    assert result.losses[2:] == pytest.approx([2.3226943016052246, 2.239748239517212], rel=1e-6)
    assert "held out  loss 2.7364" in result.output and "have changed" not in result.output


@on(2)
def test_its_pickled_shards_and_plans_open(mesh):
    saved = torch.load(RELEASED / f"shards-{mesh.rank}.pt", weights_only=False)
    w = torch.arange(15.0).view(5, 3)
    expected = {"w": w, "columns": w + 1, "gain": torch.tensor(2.0), "offloaded": w + 2}
    dims = {"w": {"shard": 0}, "columns": {"shard": 1}, "gain": {}, "offloaded": {"shard": 0}}
    like = fshard.shard(expected, mesh, rule=lambda path, x: dims[path])
    tree = saved["tree"]
    assert {name: x.shape for name, x in tree.items()} == {n: x.shape for n, x in like.items()}
    assert "host" in repr(tree["offloaded"]) and tree["w"].layout.mesh["shard"].rank == mesh.rank
    close({name: fshard.from_local(x.local, like[name]) for name, x in tree.items()}, expected, 0)
    assert saved["plan"] == fshard.jit(fshard.gather).plan(tree) and "fetch" in str(saved["plan"])
