"""fshard as users get it: installed outside the checkout, from a wheel and from a git URL."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from support.training import ROOT, TINY, rows_of

pytestmark = pytest.mark.long


def call(*words, cwd):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The working tree, as a repository of its own."""
    copy = tmp_path / "source"
    for name in call("git", "ls-files", "-coz", "--exclude-standard", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name, follow_symlinks=False)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        call("git", *words, cwd=copy)
    return copy


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_installed_command_trains_and_fshard_is_the_only_module(route, source, tmp_path):
    target = f"git+{source.as_uri()}"
    if route == "wheel":  # By way of an sdist, as a release is built.
        call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=source)
        (target,) = (tmp_path / "dist").glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, cwd=home)
    shutil.rmtree(source)

    (packages,) = home.glob("lib/*/site-packages")
    assert [x.name for x in packages.iterdir() if x.suffix != ".dist-info"] == ["fshard"]
    # Borrow the dependencies. A path added this way has none of its own .pth files read, so the
    # editable checkout stays out of sight.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = call(python, "-c", "import fshard.transforms.jit as m; print(m.__file__)", cwd=home)
    assert where.strip() == str(packages / "fshard" / "transforms" / "jit.py")

    flags = [*TINY, "--steps", 3, "--metrics", "metrics.jsonl"]
    assert "held out" in call(home / "bin" / "fshard", "train", *flags, cwd=tmp_path)
    assert len(rows_of(tmp_path / "metrics.jsonl")) == 3
