"""Stands in for GitHub's delivery of dispatches: keeps those, and passes all else to Gitea."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_DISPATCH = re.compile(r"/repos/([^/]+/[^/]+)(?:/actions/workflows/([^/]+))?/dispatches")


class Relay(ThreadingHTTPServer):
    """Give jobs `url` as GITHUB_API_URL. `waiting` holds (repository, event name, payload)."""

    def __init__(self, gitea):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.gitea, self.waiting = gitea, []
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if match := _DISPATCH.fullmatch(self.path):
            body = json.loads(content)
            if match[2]:
                event = "workflow_dispatch", {"inputs": body["inputs"]}
            else:
                payload = {"action": body["event_type"], "client_payload": body["client_payload"]}
                event = "repository_dispatch", payload
            self.server.waiting.append((match[1], *event))
            status, answer = 204, b""
        else:
            headers = {"Authorization": self.headers["Authorization"]}
            headers["Content-Type"] = "application/json"
            reply = self.server.gitea.http.request(
                self.command, f"/api/v1{self.path}", content=content, headers=headers
            )
            status, answer = reply.status_code, reply.content
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PATCH = serve

    def log_message(self, *arguments):
        pass
