"""Real git repositories, on disk and behind `git http-backend`."""

import os
import subprocess
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def git(folder, *arguments, **env):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", "-C", folder, *identity, *arguments], capture_output=True, env=os.environ | env
    )
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout).strip()


def bare(path):
    git(".", "init", "--quiet", "--bare", "--initial-branch=main", path)
    return Path(path).absolute()


def commit(folder, files, **env):
    """Commits `files` (None deletes one), in a new repository if need be."""
    folder = Path(folder).absolute()
    if not (folder / ".git").exists():
        git(".", "init", "--quiet", "--initial-branch=main", folder)
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message=Change", **env)
    return folder


def basic(token):
    return b64encode(f"x-access-token:{token}".encode()).decode()


class GitServer(ThreadingHTTPServer):
    """Serves the repositories in `root`. With `tokens`, each maps to "read" or "write"."""

    def __init__(self, root, tokens=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.tokens = root, tokens
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.authorizations = []
        self.redirect = None
        self.before = lambda handler: None
        self.deliveries = 1  # How often a push is carried out. Only the last is answered.
        self.answers = True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, self.body()
        given = self.headers.get_all("Authorization", [])
        server.authorizations += given
        server.before(self)
        if server.redirect:
            return self.reply(302, [("Location", server.redirect + self.path)])
        if len(given) > 1:
            return self.reply(400)
        if server.tokens is not None:
            rights = {basic(token): right for token, right in server.tokens.items()}
            right = rights.get(given[0].split()[-1]) if given else None
            if not right:
                return self.reply(401, [("WWW-Authenticate", 'Basic realm="git"')])
            if right == "read" and "receive-pack" in self.path:
                return self.reply(403)
        is_push = self.command == "POST" and "receive-pack" in self.path
        for _ in range(server.deliveries if is_push else 1):
            head, _, content = self.backend(body).partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        if server.answers or not is_push:
            self.reply(int(headers.pop("Status", "200")[:3]), headers.items(), content)

    do_POST = do_GET

    def body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def backend(self, body):
        path, _, query = self.path.partition("?")
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.server.root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "test",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
        }
        command = ["git", "http-backend"]
        return subprocess.run(command, input=body, env=env, capture_output=True).stdout

    def reply(self, status, headers=(), content=b""):
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(content))]:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass
