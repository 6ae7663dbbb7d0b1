"""A stand-in for the datasets of the Hugging Face Hub, with as much of its HTTP interface as `datasets` uses."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

ROUTE = re.compile(
    r"(?P<api>/api)?/datasets/(?P<name>[^/]+/[^/]+)(?:/(?P<verb>[^/]+)/(?P<revision>[^/]+)/?(?P<path>.*))?"
)


def commit(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


def git_hash(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """`server.datasets` has each one's files by its revisions. Parquet is in Git LFS, and so behind a redirect."""

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"content_length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def do_GET(self):
        url = urlsplit(self.path)
        asked = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        route = ROUTE.fullmatch(url.path)
        if not route or route["name"] not in self.server.datasets:
            return self.answer(404, x_error_code="RepoNotFound")
        revisions = self.server.datasets[route["name"]]
        files = (revisions | {commit(it): it for it in revisions.values()}).get(unquote(route["revision"] or "main"))
        if files is None:
            return self.answer(404, x_error_code="RevisionNotFound")
        path, query = unquote(route["path"] or ""), parse_qs(url.query)
        if not route["api"]:
            return self.file(files, path, is_stored="stored" in query)
        if route["verb"] in (None, "revision"):
            siblings = [{"rfilename": name} for name in files]
            return self.answer(200, {"id": route["name"], "sha": commit(files), "private": False, "siblings": siblings})
        folders = {name[: found.start()] for name in files for found in re.finditer("/", name)}
        entries = [{"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in sorted(folders)]
        entries += [{"type": "file", "path": name, "oid": git_hash(it), "size": len(it)} for name, it in files.items()]
        if route["verb"] == "paths-info":
            return self.answer(200, [it for it in entries if it["path"] in parse_qs(asked).get("paths", [])])
        if path and path not in folders:
            return self.answer(404, x_error_code="EntryNotFound")
        below = [it for it in entries if it["path"].startswith(f"{path}/".lstrip("/"))]
        is_deep = query.get("recursive", [""])[0].lower() == "true"
        return self.answer(200, [it for it in below if is_deep or it["path"].rpartition("/")[0] == path])

    do_HEAD = do_POST = do_GET

    def file(self, files, path, *, is_stored):
        if path not in files:
            return self.answer(404, x_error_code="EntryNotFound", x_repo_commit=commit(files))
        content, headers = files[path], {"x_repo_commit": commit(files)}
        if path.endswith(".parquet") and not is_stored:
            location = f"http://localhost:{self.server.server_port}{quote(unquote(self.path))}?stored=1"
            etag = f'"{hashlib.sha256(content).hexdigest()}"'
            return self.answer(302, location=location, x_linked_etag=etag, x_linked_size=len(content), **headers)
        return self.answer(200, content, etag=f'"{git_hash(content)}"', **headers)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(datasets):
    """Gives its address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.datasets = datasets
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
