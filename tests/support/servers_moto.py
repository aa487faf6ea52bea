"""Serves moto on a loopback port: `servers_moto.py PORT [CERTIFICATE KEY]`.

moto checks a PUT's condition and then writes, with no lock between, so requests take turns here.
The bucket's name asks for the faults of other servers: one that contains `no-if-match` or
`no-if-none-match` ignores that header, and one that contains `forbidden` refuses everything.
Under the prefix `busy`, every other conditional PUT is answered as AWS does when two overlap.
"""

import io
import itertools
import sys
import threading

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import run_simple
from werkzeug.wrappers import Request, Response

moto = DomainDispatcherApplication(create_backend_app)
turn = threading.Lock()
overlaps = itertools.cycle([True, False])


def serve(environ, start_response):
    environ["wsgi.input"] = io.BytesIO(Request(environ).get_data())
    path = environ["PATH_INFO"]
    for header in ("if-match", "if-none-match"):
        if f"no-{header}" in path:
            environ.pop(f"HTTP_{header.upper().replace('-', '_')}", None)
    if "forbidden" in path:
        token = environ.get("HTTP_X_AMZ_SECURITY_TOKEN")
        body = f"<Error><Code>AccessDenied</Code><Token-0>{token}</Token-0></Error>"
        return Response(body, 403)(environ, start_response)
    if "busy/heads" in path and environ["REQUEST_METHOD"] == "PUT" and next(overlaps):
        body = "<Error><Code>ConditionalRequestConflict</Code></Error>"
        return Response(body, 409)(environ, start_response)
    with turn:
        return moto(environ, start_response)


if __name__ == "__main__":
    tls = tuple(sys.argv[2:]) or None
    run_simple("127.0.0.1", int(sys.argv[1]), serve, threaded=True, ssl_context=tls)
