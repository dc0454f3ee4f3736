"""As much of Hugging Face as a download needs, served from this process on the loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

HUB_ID = "owner/model"
REVISION = "0" * 40
DROP = None, {}  # the connection is closed without a reply


class MockHub(ThreadingHTTPServer):
    """Serves `files`, and notes in `sent` the name and first byte of each download.

    A request for a range with an end is a look, and `looks` has its name, first byte and end.
    """

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.snapshot = cache / "models--owner--model" / "snapshots" / REVISION
        self.files = {}
        self.claimed_sizes = {}
        self.cut_off_at = {}  # a file's download ends at this byte, and cannot start from there
        self.failures = {}  # by method and end of the path: a status and headers, or DROP, in turn
        self.ignores_ranges = False
        self.most_bytes_a_reply = 2**62
        self.commit = REVISION
        self.requests = 0
        self.sent = []
        self.looks = []

    def cached(self):
        return {path.name for path in self.snapshot.glob("*")}

    def size(self, name):
        return self.claimed_sizes.get(name, len(self.files[name]))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests += 1
        path = self.path.partition("?")[0]
        name = path.partition("/resolve/")[2].partition("/")[2] or path.rpartition("/")[2]
        if pending := hub.failures.get((self.command, name)):
            status, headers = pending.pop(0)
            if status:
                self._reply(status, b"", headers)
        elif path.startswith(f"/api/models/{HUB_ID}/tree/"):
            tree = [
                {"type": "file", "path": name, "size": hub.size(name), "oid": REVISION}
                for name in hub.files
            ]
            self._reply(200, json.dumps(tree).encode())
        elif path.startswith(f"/api/models/{HUB_ID}"):
            siblings = [{"rfilename": name} for name in hub.files]
            model = {"id": HUB_ID, "sha": hub.commit, "siblings": siblings}
            self._reply(200, json.dumps(model).encode())
        elif path.startswith(f"/{HUB_ID}/resolve/") and name in hub.files:
            self._send_file(name)
        else:
            self._reply(404, b"", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def log_message(self, *arguments):
        """Tests read stderr."""

    def _send_file(self, name):
        hub = self.server
        content = hub.files[name]
        checksum = hashlib.sha256(content)
        if not name.endswith((".safetensors", ".gguf")):  # Git itself holds the small files
            checksum = hashlib.sha1(b"blob %d\0" % len(content) + content)
        headers = {"X-Repo-Commit": hub.commit, "ETag": f'"{checksum.hexdigest()}"'}
        if self.command == "HEAD":
            return self._reply(200, b"", headers | {"Content-Length": hub.size(name)})
        first, _, last = self.headers.get("Range", "0").removeprefix("bytes=").partition("-")
        first = 0 if hub.ignores_ranges else int(first)
        if last and not hub.ignores_ranges:
            hub.looks.append((name, first, end := int(last) + 1))
            headers["Content-Range"] = f"bytes {first}-{last}/{len(content)}"
            sent = content[first:end][: hub.most_bytes_a_reply]
            return self._reply(206, sent, headers | {"Content-Length": end - first})
        end = min(hub.cut_off_at.get(name, len(content)), first + hub.most_bytes_a_reply)
        if first >= end:
            return self._reply(403, b"")
        hub.sent.append((name, first))
        if first:
            headers["Content-Range"] = f"bytes {first}-{len(content) - 1}/{len(content)}"
        headers["Content-Length"] = len(content) - first
        self._reply(206 if first else 200, content[first:end], headers)

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client has all that it wanted
                self.wfile.write(body)


@contextmanager
def mock_hub(folder):
    """A hub that this process and its children use, with a cache of their own in `folder`."""
    cache = folder.resolve() / "hub"
    with MockHub(cache) as hub, pytest.MonkeyPatch.context() as patch:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setenv("HF_ENDPOINT", hub.url)
        patch.setenv("NO_PROXY", "127.0.0.1")
        for name, value in {
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            patch.setattr(constants, name, value)
            patch.setenv(name, str(value))
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        try:
            yield hub
        finally:
            hub.shutdown()
