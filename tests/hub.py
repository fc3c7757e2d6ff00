"""A stand-in for the Hugging Face Hub on the loopback interface, which the real clients talk to."""

import hashlib
import json
import re
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import datasets
from huggingface_hub import constants

API = re.compile(r"/api/\w+/(\w+/\w+)(?:/(revision|tree|paths-info)/(\w+)(.*))?")
FILE = re.compile(r"(?:/datasets)?/(\w+/\w+)/resolve/(\w+)/(.+)")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.fetched, self.first_delay = {}, [], 0

    def push(self, repository, *paths):
        """These files become the repository's main branch. Returns the commit."""
        files = {Path(path).name: Path(path).read_bytes() for path in paths} | {"README.md": b"A card."}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[repository, "main"] = self.commits[repository, commit] = commit, files
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        delay, self.server.first_delay = self.server.first_delay, 0
        time.sleep(delay)
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        if found := API.fullmatch(path):
            repository, kind, revision, below = found.groups()
            commit, files = self.server.commits[repository, revision or "main"]
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": _etag(data)} for name, data in files.items()
            ]
            about = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            body = None if below else json.dumps(tree if kind in ("tree", "paths-info") else about).encode()
        else:
            repository, revision, name = FILE.fullmatch(path).groups()
            commit, files = self.server.commits[repository, revision]
            body = files.get(name)
            self.server.fetched += [name] * (self.command == "GET")
        self.send_response(404 if body is None else 200)
        headers = {"X-Error-Code": "EntryNotFound"} if body is None else {"ETag": _etag(body)}
        for name, value in (headers | {"X-Repo-Commit": commit, "Content-Length": len(body or b"")}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if body and self.command != "HEAD" else b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_): ...


def _etag(data):
    return hashlib.sha1(data).hexdigest()


@contextmanager
def serving(monkeypatch, cache):
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(cache),
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": url,
            "HF_UPDATE_DOWNLOAD_COUNTS": False,
            "USE_PARQUET_EXPORT": False,
        }.items():
            monkeypatch.setattr(datasets.config, name, value)
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()
