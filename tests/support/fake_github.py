"""A strict stand-in for github.com, for what Gitea and act lack or are laxer about.

    with FakeGitHub() as github:
        job = github.run().job()                       # job.environment is what an action gets
        github.fail("POST", "/comments", after=True)   # done, but the reply is lost
        @github.route("GET", "/repos/{owner}/{repo}/pulls", needs="pull_requests:read")
        def pulls(request): return request.page([])

Every REST request is checked against GitHub's OpenAPI description. One that breaks it, or has no
route, is refused, and fails the test when the block ends. Time is `github.clock`.
"""

import hashlib
import itertools
import json
import os
import socket
import threading
import traceback
from collections import deque
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from stateward._util.clock import Clock
from stateward.github.client import GitHubClient
from support import fake_github_spec as spec

BOT = "github-actions[bot]"


class SkippingClock(Clock):
    """Real time, but sleeping skips ahead and takes none."""

    def __init__(self):
        self.skipped = 0.0

    def now(self):
        return super().now() + self.skipped

    def monotonic(self):
        return super().monotonic() + self.skipped

    def sleep(self, seconds):
        self.skipped += seconds


class Reply(Exception):
    """Return or raise one for anything but a 200. `body` is bytes, or becomes JSON."""

    def __init__(self, status, body=None, headers=None):
        self.status, self.headers = status, headers or {}
        self.body = {"message": body} if isinstance(body, str) else body


@dataclass
class Token:
    login: str
    permissions: dict | None
    repository: str | None


@dataclass
class Request:
    method: str
    url: str
    path: str
    query: dict
    headers: dict
    content: bytes
    time: float
    args: dict = field(default_factory=dict)
    token: Token | None = None
    rest: bool = False
    status: int = 0

    @property
    def json(self):
        return json.loads(self.content) if self.content else None

    @property
    def bearer(self):
        return self.headers.get("authorization", " ").partition(" ")[2]

    @property
    def repository(self):
        return f"{self.args['owner']}/{self.args['repo']}"

    def page(self, items, key=None, cursor="page"):
        """One page of `items`, linked to the next. With `key`, the list is inside an object."""
        size, number = min(100, int(self.query.get("per_page", 30))), int(self.query.get(cursor, 1))
        shown = items[(number - 1) * size : number * size]
        following = f"{self.url}?{urlencode({**self.query, cursor: number + 1})}"
        headers = {"Link": f'<{following}>; rel="next"'} if number * size < len(items) else {}
        body = {"total_count": len(items), key: shown} if key else shown
        headers["ETag"] = f'"{hashlib.sha256(json.dumps(body).encode()).hexdigest()}"'
        unchanged = headers["ETag"] == self.headers.get("if-none-match")
        return Reply(304) if unchanged else Reply(200, body, headers)


@dataclass
class Fault:
    method: str
    part: str
    reply: Reply | None
    times: float
    skip: int
    after: bool


class FakeGitHub:
    def __init__(self, repository="octo/app", clock=None):
        from support.fake_github_actions import Actions
        from support.fake_github_issues import Issues, Projects

        spec.description()
        self.repository = repository
        self.clock = clock or SkippingClock()
        self.requests, self.violations = [], []
        self.hourly_limit, self.creation_limits = 1000, {60: 80, 3600: 500}
        self.ids = itertools.count(1001)
        self.lock = threading.RLock()
        self._tokens, self._routes, self._faults = {}, [], []
        self._window, self._used, self._created = self.clock.now(), 0, deque()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.github, self._server.connections = self, set()
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.actions, self.issues, self.projects = Actions(self), Issues(self), Projects(self)
        self.run = self.actions.run
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def token(self, login=BOT, permissions=None, repository=None):
        """`permissions` is like {"issues": "write"}. None allows all, in any repository."""
        secret = f"ghs_{os.urandom(18).hex()}"
        self._tokens[secret] = Token(login, permissions, repository)
        return secret

    def client(self, token=None, **options):
        options = {"api_url": self.url, "repository": self.repository, **options}
        return GitHubClient(token or self.token(), clock=self.clock, **options)

    def environment(self, token=None):
        return {
            "GITHUB_TOKEN": token or self.token(),
            "GITHUB_API_URL": self.url,
            "GITHUB_SERVER_URL": self.url,
            "GITHUB_REPOSITORY": self.repository,
        }

    def route(self, method, template, *, needs="", rest=True, authenticate=True):
        """Adds or replaces a route. A REST `template` is spelled as in the description.

        With `rest=False` it has no token check, validation or rate limit.
        """
        assert not rest or spec.describes(method, template), f"GitHub has no {method} {template}"

        def add(handler):
            route = (method, spec.pattern(template), template, handler, needs, rest, authenticate)
            self._routes.insert(0, route)
            return handler

        return add

    def fail(self, method, part="", reply=None, *, times=1, skip=0, after=False):
        """Fails requests whose path contains `part`: with `reply`, or else by cutting the line.

        With `after`, the request takes effect first. The first `skip` matches pass.
        """
        self._faults.append(Fault(method, part, reply, times, skip, after))

    def heal(self):
        self._faults.clear()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._server.connections):
            try:
                connection.shutdown(socket.SHUT_RDWR)
            except OSError:
                continue

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
        assert not self.violations, "\n".join(self.violations)

    def answer(self, request):
        with self.lock:
            self.requests.append(request)
            fault = self._fault_for(request)
            if fault and not fault.after:
                return fault.reply
            try:
                reply = self._dispatch(request)
            except Reply as refusal:
                reply = refusal
            except Exception:
                self.violations.append(traceback.format_exc())
                reply = Reply(500, "The fake failed")
            request.status = reply.status
            self._used -= reply.status == 304  # "no change" is free
            return fault.reply if fault else reply

    def _fault_for(self, request):
        for fault in self._faults:
            if fault.times and fault.method in ("*", request.method) and fault.part in request.path:
                if not fault.skip:
                    fault.times -= 1
                    return fault
                fault.skip -= 1
        return None

    def _dispatch(self, request):
        for method, pattern, template, handler, needs, rest, authenticate in self._routes:
            if method == request.method and (match := pattern.fullmatch(request.path)):
                request.args = {name: unquote(text) for name, text in match.groupdict().items()}
                request.rest = rest
                if rest:
                    if authenticate:
                        self._authorise(request, needs)
                    self._limit(request)
                    found = spec.problems(
                        method, template, request.args, request.query, request.json
                    )
                    if found:
                        self.violations.append(f"{method} {template}: {'; '.join(found)}")
                        raise Reply(422, "Invalid request")
                reply = handler(request)
                return reply if isinstance(reply, Reply) else Reply(200, reply)
        self.violations.append(f"no route for {request.method} {request.path}")
        raise Reply(404, "Not Found")

    def _authorise(self, request, needs):
        token = request.token = self._tokens.get(request.bearer)
        if not token:
            raise Reply(401, "Bad credentials")
        if token.repository and "repo" in request.args and request.repository != token.repository:
            raise Reply(404, "Not Found")
        name, _, level = needs.partition(":")
        if (
            needs
            and token.permissions is not None
            and token.permissions.get(name) not in (level, "write")
        ):
            headers = {"X-Accepted-GitHub-Permissions": f"{name}={level}"}
            raise Reply(403, "Resource not accessible by integration", headers)

    def _limit(self, request):
        now = request.time
        if now >= self._window + 3600:
            self._window, self._used = now, 0
        if self._used >= self.hourly_limit:
            headers = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(self._window) + 3601}
            raise Reply(403, "API rate limit exceeded", headers)
        self._used += 1
        if request.method == "POST":
            for span, most in self.creation_limits.items():
                if len(self._created) >= most and self._created[-most] > now - span:
                    wait = int(self._created[-most] + span - now) + 1
                    raise Reply(
                        403, "You have exceeded a secondary rate limit", {"Retry-After": wait}
                    )
            self._created.append(now)


class _Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, address):
        """Clients are killed on purpose."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.add(self.connection)
        try:
            super().handle()
        finally:
            self.server.connections.discard(self.connection)

    def serve(self):
        github, url = self.server.github, urlsplit(self.path)
        length = int(self.headers.get("content-length", 0))
        content = self.rfile.read(length)
        request = Request(
            self.command,
            f"http://{self.headers['host']}{url.path}",
            url.path,
            dict(parse_qsl(url.query, keep_blank_values=True)),
            {name.lower(): value for name, value in self.headers.items()},
            content,
            github.clock.now(),
        )
        reply = github.answer(request) if len(content) == length else None
        if reply is None:
            self.close_connection = True
            return
        body = reply.body
        self.send_response_only(reply.status)
        if not isinstance(body, bytes):
            self.send_header("Content-Type", "application/json")
            body = b"" if body is None else json.dumps(body).encode()
        headers = {"Date": formatdate(request.time, usegmt=True), "Content-Length": len(body)}
        for name, value in {**headers, **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve
