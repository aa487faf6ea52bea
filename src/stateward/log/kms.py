"""An AWS KMS key that wraps the store's data key. The KMS key itself never leaves AWS."""

import re
import threading
from typing import Any

from stateward._util.extras import needs
from stateward.errors import (
    EncryptionKeyError,
    InvalidInputError,
    StateServiceUnavailableError,
    StatewardError,
)
from stateward.stores import aws

with needs("kms", "An AWS KMS key"):
    import boto3
    from botocore import exceptions
    from botocore.config import Config

_TIMEOUT = 10
_ANOTHER_KEYS = ("IncorrectKeyException", "InvalidCiphertextException")
_PASSING = ("ThrottlingException", "LimitExceededException", "KeyUnavailableException")


class KmsKey:
    """`name` is a key's or an alias's ARN, `alias/NAME`, or `awskms:` before these or a key id."""

    def __init__(self, name: str) -> None:
        self.name = re.sub(r"^awskms:/*", "", name.strip())
        if not re.fullmatch(r"[\w:/-]+", self.name, re.ASCII):
            raise InvalidInputError(
                "kms_key does not name an AWS KMS key. Write its ARN, alias/NAME or awskms:KEY-ID."
            )
        arn = re.match(r"arn:[\w-]+:kms:([\w-]+):", self.name)
        self._region = arn[1] if arn else aws.region()
        self._role = aws.job_role(self._region or "us-east-1", _TIMEOUT)
        self._lock = threading.Lock()
        self._client: Any = None
        self._signed_with: aws.Credentials | None = None

    def wrap(self, data_key: bytes, context: str) -> bytes:
        """`context` is not secret: CloudTrail records it, and a key policy can require it."""
        try:
            return bytes(self._call("encrypt", context, Plaintext=data_key)["CiphertextBlob"])
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            raise self._translate(error) from error

    def unwrap(self, wrapped: bytes, context: str) -> bytes | None:
        """Returns None unless this key wrapped it, with this context."""
        try:
            return bytes(self._call("decrypt", context, CiphertextBlob=wrapped)["Plaintext"])
        except (exceptions.ClientError, exceptions.BotoCoreError) as error:
            if _code(error) in _ANOTHER_KEYS:
                return None
            raise self._translate(error) from error

    def _call(self, method: str, context: str, **arguments: bytes) -> Any:
        with self._lock:
            held = self._role.credentials() if self._role else None
            if self._client is None or held is not self._signed_with:
                self._client, self._signed_with = self._connect(held), held
        # Naming the key to decrypt too stops a store's writer from substituting a key of their own.
        return getattr(self._client, method)(
            KeyId=self.name, EncryptionContext={"stateward": context}, **arguments
        )

    def _connect(self, held: aws.Credentials | None) -> Any:
        session = boto3.Session(
            *((held.key_id, held.secret, held.token) if held else ()),
            region_name=self._region or None,
        )
        retries = {"mode": "standard", "total_max_attempts": 3}
        return session.client(
            "kms",
            endpoint_url=aws.endpoint("KMS") or None,
            config=Config(connect_timeout=_TIMEOUT, read_timeout=_TIMEOUT, retries=retries),
        )

    def _translate(self, error: Any) -> StatewardError:
        if isinstance(error, exceptions.NoRegionError):
            return InvalidInputError(
                f"The KMS key {self.name} has no region. Write its ARN, or set AWS_REGION."
            )
        if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
            return StateServiceUnavailableError(f"KMS did not answer ({type(error).__name__}).")
        # Only the code is quoted, because AWS's messages can repeat the signed request.
        reason = _code(error) or type(error).__name__
        status = getattr(error, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if status >= 500 or reason in _PASSING:
            return StateServiceUnavailableError(f"KMS cannot use {self.name} now ({reason}).")
        return EncryptionKeyError(
            f"The KMS key {self.name} cannot be used ({reason}). Check that it exists and is "
            "enabled, and that this job has AWS credentials with kms:Encrypt and kms:Decrypt on it."
        )


def _code(error: Any) -> str:
    return str(error.response["Error"]["Code"]) if isinstance(error, exceptions.ClientError) else ""
