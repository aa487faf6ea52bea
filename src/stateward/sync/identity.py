"""OIDC: proof of which repository and workflow sent a message, which a leaked key cannot give."""

import os
from contextlib import closing
from typing import Any

from stateward._util.clock import Clock
from stateward._util.extras import needs
from stateward.errors import StateAccessDeniedError, StateServiceUnavailableError
from stateward.github.runtime import identity_token
from stateward.github.transport import Transport, body_of
from stateward.sync.messages import Header
from stateward.sync.settings import WORKFLOWS, Peer

_SKEW = 300


class Identity:
    def __init__(self, issuer: str, clock: Clock) -> None:
        self._issuer = issuer.rstrip("/")
        self._clock = clock

    def token(self, audience: str) -> str:
        available = os.environ.get("ACTIONS_ID_TOKEN_REQUEST_URL")
        return identity_token(audience) if available else ""

    def check(self, token: str, audience: str, header: Header, peer: Peer) -> None:
        if not token:
            if peer.id:
                raise _refused(peer, "is missing. Its job needs `id-token: write`")
            return
        claims = self._claims(token, audience, peer)
        # A job can wait in a queue for longer than a token lives. It is the message that expires.
        if not claims["iat"] - _SKEW <= header.sent <= claims["exp"] + _SKEW:
            raise _refused(peer, "was not valid when the message was sent")
        repository, number, claim = peer.repository, peer.id, "workflow_ref"
        if header.kind == "reply" and header.transport == "workflow_call":
            # A called workflow runs as its caller. Only this claim names the callee.
            repository, claim = header.receiver, "job_workflow_ref"
            number = os.environ.get("GITHUB_REPOSITORY_ID", "")
        if str(claims.get("repository")).lower() != repository:
            raise _refused(peer, f"is for the repository {claims.get('repository')!r}")
        if number and str(claims.get("repository_id")) != number:
            raise _refused(peer, f"has the repository id {claims.get('repository_id')!r}")
        home, _, workflow = str(claims.get(claim)).partition(f"/{WORKFLOWS}")
        spellings = {workflow, workflow.partition("@")[0]}
        if home.lower() != peer.repository or spellings.isdisjoint(peer.senders):
            raise _refused(peer, f"is for the workflow {claims.get(claim)!r}, not one of `senders`")

    def _claims(self, token: str, audience: str, peer: Peer) -> dict[str, Any]:
        with needs("sync", "Checking an identity token"):
            import jwt

        try:
            name = jwt.get_unverified_header(token).get("kid")
            return jwt.decode(
                token,
                jwt.PyJWKSet.from_dict(self._published_keys())[str(name)],
                algorithms=["RS256"],
                audience=audience,
                issuer=self._issuer,
                options={
                    "require": ["iat", "exp"],
                    "verify_exp": False,
                    "verify_iat": False,
                    "verify_nbf": False,
                },
            )
        except (jwt.PyJWTError, KeyError) as error:
            raise _refused(peer, f"is not valid: {error}") from error

    def _published_keys(self) -> Any:
        with closing(Transport(self._clock)) as http:
            found = body_of(http.send("GET", f"{self._issuer}/.well-known/openid-configuration"))
            if not isinstance(found, dict) or "jwks_uri" not in found:
                raise StateServiceUnavailableError(f"{self._issuer} publishes no keys.")
            return body_of(http.send("GET", found["jwks_uri"]))


def _refused(peer: Peer, problem: str) -> StateAccessDeniedError:
    return StateAccessDeniedError(f"The identity token from {peer.repository} {problem}.")
