"""A stand-in for the Hugging Face hub on this machine, which serves folders and records what it is asked."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

from huggingface_hub import constants, hf_api

_INFO = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/revision/(?P<revision>[^/]+))?")
_TREE = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class Hub(http.server.ThreadingHTTPServer):
    """While it is `down`, it answers every request with 503. Unless it `lists`, it serves files alone."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.requests, self.downloads = {}, [], []
        self.down, self.lists = False, True

    def publish(self, name, folder, branch="main"):
        commit = hashlib.sha1(f"{name} {folder}".encode()).hexdigest()
        self.commits[name, branch] = self.commits[name, commit] = commit, folder
        return name

    @property
    def downloaded_weights(self):
        return [file for file in self.downloads if file.endswith((".safetensors", ".bin"))]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.down:
            return self._answer(503)
        match = _FILE.fullmatch(path) or (hub.lists and (_INFO.fullmatch(path) or _TREE.fullmatch(path)))
        if not match:
            return self._answer(404)
        if (found := hub.commits.get((match["name"], match["revision"] or "main"))) is None:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        commit, folder = found
        sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
        if match.re is _INFO:
            files = [{"rfilename": file} for file in sizes]
            return self._answer(200, body=json.dumps({"id": match["name"], "sha": commit, "siblings": files}).encode())
        if match.re is _TREE:
            files = [{"type": "file", "path": file, "size": size, "oid": commit} for file, size in sizes.items()]
            return self._answer(200, body=json.dumps(files).encode())
        if not (folder / match["file"]).is_file():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = (folder / match["file"]).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._answer(206, headers, body[int(span[1]) : int(span[2]) + 1])
        if self.command == "GET":
            hub.downloads.append(match["file"])
        return self._answer(200, headers, body)

    do_HEAD = do_GET

    def _answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(monkeypatch, cache):
    """Points the hub's client at a new stand-in and an empty cache, in this process and in those that it starts."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        monkeypatch.setenv("HF_HUB_CACHE", str(cache))
        monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        # The client has read those variables already.
        monkeypatch.setattr(constants, "ENDPOINT", hub.address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.address)
        try:
            yield hub
        finally:
            hub.shutdown()
