"""The real Hugging Face client, against a stand-in for the hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from support.files import FIXTURES, output_of

INDEX = json.dumps({"weight_map": {"a.bias": "part.safetensors"}}).encode()
FULL = (FIXTURES / "full-v1.safetensors").read_bytes()
MODELS = {
    "plain": {"model.safetensors": FULL},
    "sharded": {"model.safetensors.index.json": INDEX, "part.safetensors": FULL},
    "pickled": {"pytorch_model.bin": (FIXTURES / "linear.pt").read_bytes()},
    "onnx": {"config.json": b"{}"},
    "empty": {},
}
PATHS = {
    "plain": ["a.bias", "a.weight", "up.weight"],
    "sharded": ["a.bias"],
    "pickled": ["bias", "weight"],
}
OPEN = """
import contextlib, io, json, sys
from unifreeze import CheckpointError
from unifreeze._checkpoint._weights import Weights
from unifreeze._checkpoint._sources import locate

def attempt(name):
    try:
        files = locate(f"someone/{name}")
        files.config("preprocessor_config.json")
        return sorted(Weights(files.weights).shapes)
    except CheckpointError as error:
        return str(error)

with contextlib.redirect_stderr(io.StringIO()) as noise:
    answers = {name: attempt(name) for name in sys.argv[1:]}
print(json.dumps(answers | {"noise": noise.getvalue()}))
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        model, name = ["", "", *self.path.split("/")[2:3]][-1], self.path.rpartition("/")[2]
        body = MODELS.get(model, {}).get(name, b"")
        if self.server.mirror and not body:
            self.send_error(404)
            return
        status, fault = (404, "EntryNotFound") if model in MODELS else (401, "RepoNotFound")
        self.send_response(200 if body else status)
        if not body:
            self.send_header("X-Error-Code", "GatedRepo" if model == "gated" else fault)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.mirror = [], False
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def attempt(server, tmp_path):
    def attempt(*names, **more):
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "0",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        return json.loads(output_of(OPEN, *names, **environment | more))

    return attempt


def test_each_fault_has_its_message_and_downloads_then_need_no_network(server, attempt):
    answers = attempt(*MODELS, "gated", "typo")
    assert {name: answers[name] for name in PATHS} == PATHS
    assert "no safetensors weights" in answers["onnx"]
    assert "no safetensors weights" in answers["empty"]
    assert "is a gated model" in answers["gated"]
    assert "neither a local path nor a model" in answers["typo"]
    server.asked.clear()
    assert attempt(*PATHS) == PATHS | {"noise": ""}
    assert not server.asked
    offline = attempt("plain", "other", HF_HUB_OFFLINE="1")
    assert offline["plain"] == PATHS["plain"] and "cannot be reached" in offline["other"]


def test_a_mirror_that_answers_a_missing_file_with_a_bare_404_serves_too(server, attempt):
    server.mirror = True
    answers = attempt(*PATHS, "onnx", "typo")
    assert {name: answers[name] for name in PATHS} == PATHS
    assert "no safetensors weights" in answers["onnx"]
    assert "neither a local path nor a model" in answers["typo"]
