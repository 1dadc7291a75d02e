"""What was written for the first release, and by it. The fixtures must never be edited."""

import contextlib
import runpy
import shutil

import pytest
import torch

import fshard

from support.oracle import close
from support.pool import on
from support.training import ROOT, SHORT, on_pool, python_blocks

RELEASED = ROOT / "tests" / "fixtures" / "released"


@pytest.mark.parametrize("page", ["laws", "plans", "transforms"])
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
    (before, expected), (after, found) = result("schedule_pass")
    assert after.peak_bytes > before.peak_bytes
    close(found, expected, 0)
    assert all(grad.any() for grad in result("per_sample_clipping").values())


@pytest.mark.parametrize("world", [2, 3])
def test_its_run_of_fshard_train_resumes_with_the_losses_that_it_would_have_had(world, tmp_path):
    out = shutil.copytree(RELEASED / "run", tmp_path / "run")
    words = [*SHORT, "--width", 4, "--layers", 1, "--heads", 2, "--data", RELEASED / "data.txt"]
    result = on_pool(world, tmp_path / "metrics", *words, "--steps", 4, "--out", out, "--resume")
    assert result.status == 0 and [row["step"] for row in result.rows] == [3, 4]
    assert result.losses == pytest.approx([5.516180992126465, 5.488059043884277], rel=1e-6)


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
