"""Downloads, against the hub's real client and a small server on loopback that plays the hub."""

import contextlib
import hashlib
import http.server
import json
import os
import threading
import time
from datetime import timedelta
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers as hf
from huggingface_hub import constants

import fshard
from fshard.distributed.connections import connections

from support.oracle import refused
from support.pool import on

NAME, COMMIT = "someone/tiny", "c0" * 20
TEMPLATE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes))
    model.save_pretrained(folder, max_shard_size="2KB")
    (folder / "tokenizer.json").write_text("the tokenizer")
    for name in (TEMPLATE, "original/tokenizer.model"):
        (folder / name).parent.mkdir()
        (folder / name).write_text(name)
    return folder


@pytest.fixture(scope="module")
def endpoint(published):
    files = {str(x.relative_to(published)): x.read_bytes() for x in published.rglob("*.*")}
    tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
    tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": tags[n]} for n in files]
    info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.replace("%2F", "/").rpartition(f"{COMMIT}/")[2]
            body = files.get(name) or json.dumps(tree if "/tree/" in self.path else info).encode()
            self.send_response(200 if NAME in self.path else 404)
            self.send_header("Content-Length", len(body))
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", tags.get(name, ""))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextlib.contextmanager
def hub_at(endpoint, cache, *, offline=False, delay=0):
    """Yields a spy on this rank's downloads."""
    real = huggingface_hub.snapshot_download

    def slowly(*args, **kwargs):
        time.sleep(delay * (spy.call_count == 1))
        return real(*args, **kwargs, endpoint=endpoint)

    with (
        mock.patch.multiple(constants, HF_HUB_CACHE=str(cache), HF_HUB_OFFLINE=offline),
        mock.patch.object(huggingface_hub, "snapshot_download", side_effect=slowly) as spy,
    ):
        yield spy


@on(2)
def test_a_model_that_was_loaded_once_loads_and_exports_offline(
    mesh, endpoint, published, tmp_path
):
    with hub_at(endpoint, tmp_path / "cache") as spy:
        fshard.from_pretrained(NAME, mesh)
    assert spy.called == (mesh.rank == 0)
    with hub_at(endpoint, tmp_path / "cache", offline=True):
        _, params, _, buffers = fshard.from_pretrained(NAME, mesh)
        fshard.export_pretrained(tmp_path / "out", params | buffers, like=NAME)
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "the tokenizer"
    assert (tmp_path / "out" / TEMPLATE).read_text() == TEMPLATE
    assert not list(tmp_path.rglob("tokenizer.model"))
    ours, theirs = (hf.LlamaForCausalLM.from_pretrained(x) for x in (tmp_path / "out", published))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@on(1)
def test_a_cache_without_the_tokenizer_exports_the_weights_offline_and_raises(
    mesh, endpoint, tmp_path
):
    with hub_at(endpoint, tmp_path / "cache"):
        _, params, _, buffers = fshard.from_pretrained(NAME, mesh)
    next(tmp_path.rglob("tokenizer.json")).unlink()
    with (
        hub_at(endpoint, tmp_path / "cache", offline=True),
        refused("The weights and config are in", "tokenizer's files"),
    ):
        fshard.export_pretrained(tmp_path / "out", params | buffers, like=NAME)
    assert "model.safetensors" in os.listdir(tmp_path / "out")


@on("sockets 3")
def test_the_first_rank_of_each_host_downloads(mesh, endpoint, tmp_path):
    host = "ab"[mesh.rank > 0]
    with mock.patch("socket.gethostname", lambda: host), hub_at(endpoint, tmp_path) as spy:
        fshard.from_pretrained(NAME, mesh)
    assert spy.called == (mesh.rank < 2)


@on(2)
def test_every_rank_hears_why_a_download_failed(mesh, endpoint, tmp_path):
    with hub_at(endpoint, tmp_path), refused("someone/else", "is not a folder"):
        fshard.from_pretrained("someone/else", mesh)


@pytest.mark.slow
@on(2)
def test_a_download_may_outlast_the_timeout(mesh, endpoint, tmp_path):
    with hub_at(endpoint, tmp_path):
        fshard.from_pretrained(NAME, mesh)  # Imports are slow too.
    with (
        mock.patch.object(connections(mesh), "timeout", timedelta(seconds=4)),
        hub_at(endpoint, tmp_path, delay=8),
    ):
        assert "lm_head.weight" in fshard.from_pretrained(NAME, mesh)[1]
