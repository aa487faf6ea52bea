"""The Actions results service, which keeps artifacts and caches behind signed URLs."""

import base64
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlsplit

from stateward._util.clock import Clock
from stateward.errors import StateAccessDeniedError, StateServiceUnavailableError
from stateward.github.transport import Transport, body_of

NO_RUNTIME_TOKEN = (
    "ACTIONS_RUNTIME_TOKEN and ACTIONS_RESULTS_URL are not set. GitHub gives them to actions, but "
    "not to `run:` steps: pass the command as the Stateward action's `run` input."
)
_BLOCK_BYTES = 10 * 1024 * 1024


def available(environment: Mapping[str, str] = os.environ) -> bool:
    return bool(environment.get("ACTIONS_RUNTIME_TOKEN") and environment.get("ACTIONS_RESULTS_URL"))


class Results:
    """One of the service's parts, such as `ArtifactService`."""

    def __init__(self, part: str, environment: Mapping[str, str], transport: Transport | None):
        if not available(environment):
            raise StateAccessDeniedError(NO_RUNTIME_TOKEN)
        self.token = environment["ACTIONS_RUNTIME_TOKEN"].strip()
        url = urlsplit(environment["ACTIONS_RESULTS_URL"].strip())
        self.url = f"{url.scheme}://{url.netloc}/twirp/github.actions.results.api.v1.{part}"
        self._transport = transport or Transport(Clock())

    def call(self, method: str, body: dict[str, Any], *, idempotent: bool = True) -> dict[str, Any]:
        url = f"{self.url}/{method}"
        reply = body_of(
            self._transport.send("POST", url, token=self.token, json=body, idempotent=idempotent)
        )
        if not isinstance(reply, dict):
            raise StateServiceUnavailableError(f"{method} at {self.url} gave an empty answer.")
        return reply

    def put(self, signed_url: str, content: bytes, media_type: str) -> None:
        """Always by block and list: Gitea and act accept a plain PUT, but store nothing."""
        names = []
        for start in range(0, len(content), _BLOCK_BYTES):
            block = content[start : start + _BLOCK_BYTES]
            names.append(base64.b64encode(b"%012d" % start).decode())
            url = f"{signed_url}&comp=block&blockid={quote(names[-1], safe='')}"
            self._transport.send("PUT", url, content=block, idempotent=True)
        listed = "".join(f"<Latest>{name}</Latest>" for name in names)
        xml = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{listed}</BlockList>'.encode()
        url, headers = f"{signed_url}&comp=blocklist", {"x-ms-blob-content-type": media_type}
        self._transport.send("PUT", url, headers=headers, content=xml, idempotent=True)

    def get(self, signed_url: str, max_bytes: int) -> bytes:
        return self._transport.send("GET", signed_url, max_bytes=max_bytes).content

    def close(self) -> None:
        self._transport.close()


def field(reply: Mapping[str, Any], name: str) -> Any:
    """A reply may spell `signed_url` as `signedUrl`, and leaves out what is empty."""
    first, *rest = name.split("_")
    return reply.get(name, reply.get(first + "".join(word.title() for word in rest)))
