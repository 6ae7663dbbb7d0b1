"""Uploads to a stand-in for the Hub. The real client uploads to it too, which keeps the stand-in honest."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import ModelCard

TOKEN = "hf_secret"
PART = 100_000


class Hub:
    """A repository's files by name. Large ones go to a storage on another port, in parts if they are over PART."""

    def __init__(self):
        self.repositories, self.visibility, self.blobs, self.parts = {}, {}, {}, {}
        self.busy, self.stored = 0, 0
        self.creation_refusal = None
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.url, self.storage = (f"http://127.0.0.1:{server.server_port}" for server in self.servers)
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, daemon=True).start()

    def post(self, path, body):
        match path.strip("/").split("/"):
            case ["api", "repos", "create"] if self.creation_refusal:
                return self.creation_refusal, {}
            case ["api", "repos", "create"]:
                asked = json.loads(body)
                name = f"{asked['organization']}/{asked['name']}"
                status = 409 if name in self.repositories else 200
                self.repositories.setdefault(name, {})
                self.visibility.setdefault(name, asked.get("visibility"))
                return status, {"url": f"{self.url}/{name}"}
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "models", _, _, "preupload", "main"]:
                modes = {
                    file["path"]: "lfs" if file["size"] > 8000 else "regular" for file in json.loads(body)["files"]
                }
                return 200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            case [_, _, "info", "lfs", "objects", "batch"]:
                return 200, {"objects": [self.actions(**blob) for blob in json.loads(body)["objects"]]}
            case ["complete", oid]:
                self.blobs[oid] = b"".join(self.parts[part["etag"]] for part in json.loads(body)["parts"])
                return 200, {}
            case ["verify"]:
                oid = json.loads(body)["oid"]
                return (200 if hashlib.sha256(self.blobs[oid]).hexdigest() == oid else 400), {}
            case ["api", "models", owner, name, "commit", "main"]:
                header, *lines = map(json.loads, body.splitlines())
                assert header["key"] == "header" and header["value"]["summary"]
                for file in (line["value"] for line in lines):
                    contents = self.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                    self.repositories[f"{owner}/{name}"][file["path"]] = contents
                return 200, {"commitOid": "0" * 40, "commitUrl": f"{self.url}/{owner}/{name}/commit/{'0' * 40}"}
        return 404, {}

    def actions(self, oid, size):
        if oid in self.blobs:
            return {"oid": oid, "size": size}
        upload = {"href": f"{self.storage}/{oid}"}
        if size > PART:
            parts = {f"{part + 1:05}": f"{self.storage}/{oid}.{part}" for part in range(-(-size // PART))}
            upload = {"href": f"{self.url}/complete/{oid}", "header": {"chunk_size": str(PART)} | parts}
        return {"oid": oid, "size": size, "actions": {"upload": upload, "verify": {"href": f"{self.url}/verify"}}}


class Handler(BaseHTTPRequestHandler):
    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, status, fields, **headers):
        data = json.dumps(fields).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(data))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        name = self.path.removeprefix("/api/models/")
        self.answer(*((200, {"id": name}) if name in self.server.hub.repositories else (404, {})))

    def do_POST(self):
        body = self.body()
        allowed = self.headers["Authorization"] == f"Bearer {TOKEN}" or self.path.startswith("/complete")
        self.answer(*(self.server.hub.post(self.path, body) if allowed else (401, {})))

    def do_PUT(self):
        hub, name, body = self.server.hub, self.path[1:], self.body()
        if "Authorization" in self.headers:
            return self.answer(400, {})
        if hub.busy:
            hub.busy -= 1
            return self.answer(503, {})
        hub.stored += 1
        (hub.parts if "." in name else hub.blobs)[name] = body
        self.answer(200, {}, ETag=name)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    hub = Hub()
    yield hub
    for server in hub.servers:
        server.shutdown()


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_adapter_and_model_arrive_whole_with_a_card(folder, hub):
    folder.train("qwen2")
    online = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "", "HF_TOKEN": TOKEN}
    hub.busy = 1
    said = folder.learner("export", "run", "--push", "me/adapter", **online)
    assert f"{hub.url}/me/adapter" in said and TOKEN not in said
    folder.learner("export", "run", "--merged", "merged", "--push", "me/model", "--public", **online)
    assert hub.repositories == {
        "me/adapter": contents(folder.path / "run" / "adapter"),
        "me/model": contents(folder.path / "merged"),
    }
    assert hub.visibility == {"me/adapter": "private", "me/model": "public"} and hub.parts
    cards = [ModelCard(files["README.md"].decode()) for files in hub.repositories.values()]
    assert [card.data.library_name for card in cards] == ["peft", "transformers"]

    stored, hub.creation_refusal = hub.stored, 402
    folder.learner("export", "run", "--push", "me/adapter", **online)
    assert hub.stored == stored
    assert "payment" in folder.learner("export", "run", "--push", "me/x", code=2, **online)
    assert "can write" in folder.learner("export", "run", "--push", "me/x", code=2, **online | {"HF_TOKEN": "other"})


def test_the_stand_in_serves_the_real_client(tmp_path, hub):
    for name, size in {"small.txt": 10, "medium.bin": 9000, "large.bin": 3 * PART + 1}.items():
        (tmp_path / name).write_bytes(os.urandom(size))
    script = (
        "from pathlib import Path; from huggingface_hub import *; create_repo('me/real', private=True);"
        "create_commit('me/real', [CommitOperationAdd(f.name, f) for f in Path().iterdir()], commit_message='Add')"
    )
    variables = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=variables, check=True)
    assert (hub.repositories, hub.visibility) == ({"me/real": contents(tmp_path)}, {"me/real": "private"})
    hub.creation_refusal = 402
    again = "import huggingface_hub; huggingface_hub.create_repo('me/real', exist_ok=True)"
    subprocess.run([sys.executable, "-c", again], env=variables, check=True)
