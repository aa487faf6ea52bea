"""Exchanges a job's OIDC identity token for short-lived AWS credentials, for S3 and KMS.

No SDK is needed, because this one request to STS is not signed: the token is the proof.
"""

import os
import re
import ssl
import threading
from datetime import datetime
from urllib.parse import urlsplit
from xml.etree import ElementTree

from msgspec import Struct

from stateward._util.clock import Clock
from stateward._util.connections import http_client
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateServiceUnavailableError,
)
from stateward.github import runtime
from stateward.stores.address import is_loopback

# Longer than obstore's own margin of five minutes, so that it is never handed what it discards.
_RENEW_SECONDS = 600
# When STS cannot fetch GitHub's keys, it may also call the token invalid.
_PASSING = re.compile(
    "IDPCommunicationError|Throttling|RequestLimitExceeded|retrieve verification key"
)


class Credentials(Struct, frozen=True):
    key_id: str
    secret: str
    token: str
    expires: datetime

    def __repr__(self) -> str:
        return f"Credentials(expires={self.expires})"


def region() -> str:
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION", "")


def endpoint(service: str, given: str = "") -> str:
    """The address that replaces AWS's own for `service`, if any. It must be HTTPS or local."""
    url = given or os.environ.get(f"AWS_ENDPOINT_URL_{service}")
    url = url or os.environ.get("AWS_ENDPOINT_URL", "")
    if not url:
        return ""
    if not re.fullmatch(r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[\w./-]*)?", url, re.ASCII):
        raise InvalidInputError(f"The {service} endpoint must look like https://HOST:PORT.")
    plain = url.startswith("http:") and not is_loopback(urlsplit(url).hostname or "")
    if plain and os.environ.get("AWS_ALLOW_HTTP", "").lower() not in ("true", "1"):
        raise InvalidInputError(
            f"The {service} endpoint {url} is not encrypted. Use https:// or, on a network that "
            "you trust, set AWS_ALLOW_HTTP=true."
        )
    return url.rstrip("/")


def job_role(region: str, timeout: float) -> "JobRole | None":
    """The role in AWS_ROLE_ARN, if this is a job that should assume it with its own identity."""
    arn = os.environ.get("AWS_ROLE_ARN", "").strip()
    # A token file means that the runner's platform (EKS) set the role, and the drivers read it.
    if not arn or os.environ.get("AWS_WEB_IDENTITY_TOKEN_FILE"):
        return None
    if os.environ.get("AWS_ACCESS_KEY_ID") and not os.environ.get("ACTIONS_ID_TOKEN_REQUEST_URL"):
        return None
    return JobRole(arn, region, timeout, Clock())


class JobRole:
    def __init__(self, arn: str, region: str, timeout: float, clock: Clock) -> None:
        domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
        self._url = endpoint("STS") or f"https://sts.{region}.{domain}"
        self._audience = f"sts.{domain}"
        self._arn = arn
        self._timeout = timeout
        self._clock = clock
        self._lock = threading.Lock()
        self._held: Credentials | None = None

    def credentials(self) -> Credentials:
        """Renews them before they expire, so a job can outlast its first session."""
        with self._lock:
            held = self._held
            if not held or held.expires.timestamp() - self._clock.now() < _RENEW_SECONDS:
                held = self._held = self._assume()
            return held

    def _assume(self) -> Credentials:
        import httpx

        identity = runtime.identity_token(self._audience)
        form = {
            "Action": "AssumeRoleWithWebIdentity",
            "Version": "2011-06-15",
            "RoleArn": self._arn,
            "RoleSessionName": f"stateward-{os.environ.get('GITHUB_RUN_ID', 'job')}",
            "WebIdentityToken": identity,
        }
        try:
            authorities = ssl.create_default_context(cafile=os.environ.get("AWS_CA_BUNDLE") or None)
        except OSError as error:
            raise InvalidInputError(f"AWS_CA_BUNDLE cannot be read as PEM: {error}") from error
        try:
            with http_client(self._timeout, verify=authorities) as client:
                response = client.post(self._url, data=form)
            reply = ElementTree.fromstring(response.content)
        except (httpx.RequestError, ElementTree.ParseError) as error:
            raise StateServiceUnavailableError(
                f"STS at {self._url} gave no usable answer ({type(error).__name__})."
            ) from error

        def field(name: str) -> str:
            return reply.findtext(f".//{{*}}{name}", "").replace(identity, "***")

        if not (response.is_success and field("Expiration")):
            reason = f"{field('Code')}: {field('Message')}"
            said = f"STS did not grant {self._arn} ({reason})."
            if not response.is_client_error or _PASSING.search(reason):
                raise StateServiceUnavailableError(said)
            raise StateAccessDeniedError(
                f"{said} The role must trust token.actions.githubusercontent.com for this "
                f"repository, with the audience {self._audience}."
            )
        secret, token = field("SecretAccessKey"), field("SessionToken")
        runtime.mask(secret)
        runtime.mask(token)
        expires = datetime.fromisoformat(field("Expiration"))
        return Credentials(field("AccessKeyId"), secret, token, expires)
