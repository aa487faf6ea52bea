"""The loopback listener."""

import logging
import os
import socket
import sys

from waitress.server import create_server

from stateward._util.documents import MAX_YAML_BYTES
from stateward.errors import InvalidInputError
from stateward.web.access import Access
from stateward.web.app import create_app
from stateward.web.site import Site

# The largest form holds a config file, and percent-encoding can triple it.
_MAX_REQUEST_BYTES = 4 * MAX_YAML_BYTES


class Server:
    """Listens from the moment that it is made, so its address can be handed out at once."""

    def __init__(self, site: Site, port: int = 0) -> None:
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise InvalidInputError(
                f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Choose another, "
                "or leave --port out."
            ) from error
        access = Access()
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={access.token}"
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # It warns of any wait.
        self._server = create_server(
            create_app(site, access),
            sockets=[listener],
            url_prefix=access.prefix,
            max_request_body_size=_MAX_REQUEST_BYTES,
            # Past this a response goes to a temporary file, also one from an encrypted store.
            outbuf_overflow=sys.maxsize,
        )

    def run(self) -> None:
        """Returns at Ctrl+C."""
        self._server.run()
