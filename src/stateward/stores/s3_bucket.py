"""A bucket as the S3 store needs it: conditional reads and writes, and errors that are ours."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore import exceptions
from obstore.store import S3Store

from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateServiceUnavailableError,
    StatewardError,
)
from stateward.stores import aws
from stateward.stores.address import Address

_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_HOW_TO_SIGN_IN = (
    "In Actions, set AWS_ROLE_ARN and grant `id-token: write`; elsewhere, set AWS_ACCESS_KEY_ID "
    "and AWS_SECRET_ACCESS_KEY."
)
_driver_started: dict[str, int] = {}


class Bucket:
    def __init__(self, address: Address) -> None:
        if address.user or address.password:
            raise InvalidInputError(f"An s3:// URL takes no credentials. {_HOW_TO_SIGN_IN}")
        if not re.fullmatch(r"[\w.-]+", address.hosts, re.ASCII):
            raise address.invalid("names no bucket (a server's address goes in ?endpoint=URL)")
        region = address.options.get("region") or aws.region() or "us-east-1"
        if not re.fullmatch(r"[\w-]+", region, re.ASCII):
            raise address.invalid("needs a region such as eu-west-1")
        self._address = address
        self._role = aws.job_role(region, address.timeout)
        _check_credentials(address, self._role)

        config: Any = {"region": region, "conditional_put": "etag"}
        client: Any = {"timeout": timedelta(seconds=address.timeout)}
        if endpoint := aws.endpoint("S3", address.options.get("endpoint", "")):
            config |= {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
            client["allow_http"] = endpoint.startswith("http:")
        try:
            if authority := address.file("ca") or os.environ.get("AWS_CA_BUNDLE"):
                client["root_certificate"] = Path(authority).read_bytes()
            self._s3 = S3Store(
                address.hosts,
                prefix=address.path or None,
                config=config,
                client_options=client,
                # A write that the driver sent twice would lose the race against itself.
                retry_config={"max_retries": 0},
                credential_provider=self._credentials if self._role else None,
            )
        except (exceptions.BaseError, ValueError, OSError) as error:
            raise InvalidInputError(f"{address} cannot be used: {_summary(error)}.") from None

    def get(self, key: str, unless: str | None = None) -> tuple[bytes | None, str | None]:
        """The object and its ETag. Both are None if it is absent, the first if it is `unless`."""
        with self._request():
            try:
                found = self._s3.get(key, options={"if_none_match": unless} if unless else {})
                etag = found.meta["e_tag"]
                return bytes(found.bytes()), etag
            except exceptions.NotModifiedError:
                return None, unless
            except (FileNotFoundError, exceptions.NotFoundError) as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None, None

    def replace(self, key: str, data: bytes, etag: str | None) -> str | None:
        """Writes if the object has `etag`, or is absent for None. Returns the new one, or None."""
        mode: Any = {"e_tag": etag} if etag else "create"
        with self._request():
            try:
                return self._s3.put(key, data, mode=mode, use_multipart=False)["e_tag"]
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return None

    def put(self, key: str, data: bytes) -> None:
        with self._request():
            self._s3.put(key, data, use_multipart=False)

    def delete(self, keys: Sequence[str]) -> None:
        with self._request():
            self._s3.delete(keys)

    def sizes(self, folder: str, after: str | None = None) -> Iterator[tuple[str, int]]:
        """The keys under `folder` in order, each with its object's size."""
        with self._request():
            for chunk in self._s3.list(folder, offset=after):
                for found in chunk:
                    yield found["path"], found["size"]

    def _credentials(self) -> Any:
        assert self._role
        held = self._role.credentials()
        return {
            "access_key_id": held.key_id,
            "secret_access_key": held.secret,
            "token": held.token,
            "expires_at": held.expires,
        }

    @contextmanager
    def _request(self) -> Iterator[None]:
        if _driver_started.setdefault("in", os.getpid()) != os.getpid():
            raise InvalidInputError(
                "The S3 driver's threads do not survive a fork, and this process was forked after "
                'its parent had used S3. Start it with multiprocessing.get_context("spawn").'
            )
        if self._role:
            self._role.credentials()  # Here, because the driver would wrap our error in its own.
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            # Not the cause: S3's replies can repeat the request, with its session token.
            raise self._translate(error) from None

    def _translate(self, error: Exception) -> StatewardError:
        text = str(error)
        said = f"{self._address}: {_summary(error)}."
        if "InvalidCertificate" in text:
            return StateAccessDeniedError(
                f"{self._address}: the server's certificate is not trusted. Name its authority "
                "with ?ca=FILE."
            )
        if "NoSuchBucket" in text:
            return InvalidInputError(f"{said} Create the bucket first.")
        if re.search("redirect|AuthorizationHeaderMalformed", text, re.IGNORECASE):
            return InvalidInputError(f"{said} Set AWS_REGION to the bucket's region.")
        if "NotImplemented" in text:
            return InvalidInputError(f"{said} The server must support conditional writes.")
        if isinstance(
            error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError
        ) or re.search("403 Forbidden|ExpiredToken|InvalidToken", text):
            return StateAccessDeniedError(f"{said} Check the bucket's policy. {_HOW_TO_SIGN_IN}")
        if "latest/api/token" in text:
            said += f" No AWS credentials were found. {_HOW_TO_SIGN_IN}"
        return StateServiceUnavailableError(said)


def _check_credentials(address: Address, role: aws.JobRole | None) -> None:
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"):
        # The driver panics on a header that it cannot send.
        if not re.fullmatch(r"[!-~]*", os.environ.get(name, "")):
            raise InvalidInputError(f"{name} holds a line break or another stray character.")
    # With none, the driver asks the instance's metadata service, and ignores AWS's switch for it.
    no_metadata = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    if no_metadata and not (role or any(map(os.environ.get, _CREDENTIALS))):
        raise StateAccessDeniedError(f"{address} needs credentials. {_HOW_TO_SIGN_IN}")


def _summary(error: Exception) -> str:
    """S3's error code, or else the driver's first line up to any reply that it quotes."""
    if code := re.search(r"<Code>(\w+)</Code>", str(error)):
        return f"the server answered {code[1]}"
    return re.split(r"[\n<{]", str(error))[0][:400].rstrip(" .:")
