"""Serves one model's folder on loopback, with as much of three APIs as their clients need to download it."""

import base64
import hashlib
import json
import re
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

NAME = "org/tiny"
"""The model's name on Hugging Face and on ModelScope. In Google Cloud Storage it is the bucket and the folder."""
TOKEN = "hf_onlyForThisTest"
"""Hugging Face refuses every request without it."""
_COMMIT = "c0" * 20


class FakeHubs(ThreadingHTTPServer):
    """Hugging Face, ModelScope and Google Cloud Storage at one `url`."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if path.startswith("/api/v1/"):
            self._modelscope(path, query)
        elif "/storage/v1/" in path:
            self._cloud_storage(path, query)
        else:
            self._hugging_face(path)

    def do_HEAD(self):
        self.do_GET()

    def _hugging_face(self, path):
        files = self.server.files
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self._send(b"{}", HTTPStatus.UNAUTHORIZED, {"X-Error-Code": "GatedRepo"})
        elif "/resolve/" in path:
            self._send_file(path.rpartition("/")[2], {"X-Repo-Commit": _COMMIT})
        elif re.search(r"/tree/[^/]+/?$", path):
            self._send_json([self._tree_entry(name) for name in files])
        elif re.fullmatch(f"/api/models/{NAME}(/revision/[^/]+)?", path):
            self._send_json({"id": NAME, "sha": _COMMIT, "siblings": [{"rfilename": name} for name in files]})
        else:
            self._send_file(None)

    def _tree_entry(self, name):
        return {"type": "file", "path": name, "size": len(self.server.files[name]), "oid": self._digest(name)[:40]}

    def _modelscope(self, path, query):
        if path.endswith("/repo"):
            self._send_file(query["FilePath"])
            return
        files = [
            {"Name": name, "Path": name, "Type": "blob", "Size": len(content), "Sha256": self._digest(name)}
            for name, content in self.server.files.items()
        ]
        revisions = {"Branches": [{"Revision": "master"}], "Tags": []}
        self._send_json({"Code": 200, "Success": True, "Data": {"Files": files, "RevisionMap": revisions}})

    def _cloud_storage(self, path, query):
        name = path.rpartition("/")[2]
        if name == "o":
            self._send_json({"items": [self._object(name) for name in self.server.files]})
        elif query.get("alt") == "media":
            self._send_file(name)
        else:
            self._send_json(self._object(name) if name in self.server.files else {})

    def _object(self, name):
        import google_crc32c

        content = self.server.files[name]
        bucket, folder = NAME.split("/")
        checksum = base64.b64encode(google_crc32c.Checksum(content).digest()).decode()
        return {"bucket": bucket, "name": f"{folder}/{name}", "size": len(content), "generation": 1, "crc32c": checksum}

    def _digest(self, name):
        return hashlib.sha256(self.server.files[name]).hexdigest()

    def _send_file(self, name, headers=None):
        headers = dict(headers or {})
        if name not in self.server.files:
            self._send(b"{}", HTTPStatus.NOT_FOUND, headers | {"X-Error-Code": "EntryNotFound"})
            return
        content = self.server.files[name]
        headers["ETag"] = f'"{self._digest(name)}"'
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted is None:
            self._send(content, HTTPStatus.OK, headers)
            return
        first = int(wanted[1])
        part = content[first : int(wanted[2] or len(content)) + 1]
        headers["Content-Range"] = f"bytes {first}-{first + len(part) - 1}/{len(content)}"
        self._send(part, HTTPStatus.PARTIAL_CONTENT, headers)

    def _send_json(self, value):
        self._send(json.dumps(value).encode(), HTTPStatus.OK, {"Content-Type": "application/json"})

    def _send(self, body, status, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
