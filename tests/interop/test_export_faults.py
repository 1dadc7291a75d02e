"""An export over an earlier one, stopped at each change to the folder."""

import contextlib
import itertools
import os
from unittest import mock

import pytest
import transformers as hf

import fshard

from support.pool import slow
from support.training import save_tiny_llama

ONE_FILE, SEVERAL = "1GB", 40_000


@contextlib.contextmanager
def stopped_at(count):
    """Raises in place of that rename or removal, and of all later ones, as if killed."""

    def counted(real):
        def call(*args, **kwargs):
            if next(calls) >= count:
                raise KeyboardInterrupt
            return real(*args, **kwargs)

        return call

    calls = itertools.count()
    with mock.patch.multiple(os, replace=counted(os.replace), unlink=counted(os.unlink)):
        yield


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Writes a model whose weights all are `n`, with a config that says `mark`."""
    base = save_tiny_llama(tmp_path_factory.mktemp("base"))
    _, params, _, buffers = fshard.from_pretrained(base, fshard.make_mesh(device="cpu"))

    def write(folder, n, size, mark=None):
        config = hf.AutoConfig.from_pretrained(base, eos_token_id=mark or n)
        tree = fshard.tree.map(lambda w: w * 0 + n, params) | buffers
        fshard.export_pretrained(folder, tree, like=base, config=config, max_shard_size=size)

    return write


def found_in(folder):
    try:
        model = hf.AutoModelForCausalLM.from_pretrained(folder)
    except OSError:
        return None
    return *{x.flatten()[0].item() for x in model.parameters()}, model.config.eos_token_id


@pytest.mark.parametrize(
    ("before", "after", "mark"),
    [
        slow(SEVERAL, SEVERAL, 2),
        (ONE_FILE, ONE_FILE, 1),
        slow(ONE_FILE, ONE_FILE, 2),
        slow(ONE_FILE, SEVERAL, 2),
        slow(SEVERAL, ONE_FILE, 2),
    ],
)
def test_a_stopped_export_leaves_the_old_model_the_new_or_none(
    before, after, mark, export, tmp_path
):
    outcomes = []
    for count in itertools.count():
        export(tmp_path, 1, before)
        assert not list(tmp_path.glob(".*"))
        with contextlib.suppress(KeyboardInterrupt), stopped_at(count):
            export(tmp_path, 2, after, mark)
        outcomes.append(found_in(tmp_path))
        if outcomes[-1] == (2, mark):
            break
    gap = [] if (before, after, mark) == (ONE_FILE, ONE_FILE, 1) else [None]
    assert [x for x, _ in itertools.groupby(outcomes)] == [(1, 1), *gap, (2, mark)]


def test_weights_stay_private_in_however_many_files(export, tmp_path):
    export(tmp_path, 1, ONE_FILE)
    (tmp_path / "model.safetensors").chmod(0o600)
    export(tmp_path, 2, SEVERAL)
    modes = [path.stat().st_mode & 0o777 for path in tmp_path.glob("model*")]
    assert len(modes) > 2 and set(modes) == {0o600}
