"""Envelope encryption: the user's key wraps a random data key, and data keys seal commits."""

import hmac
import os
from collections.abc import Sequence
from functools import cached_property
from hashlib import sha256
from typing import Protocol

from stateward.errors import EncryptionKeyError, InvalidInputError
from stateward.log.records import Keys

KEY_BYTES = 32
_NONCE_BYTES = 12
_SHORTEST_SECRET = 22  # 128 bits in base64. It is stretched by no password hash.


class MasterKey(Protocol):
    def wrap(self, data_key: bytes, context: str) -> bytes: ...

    def unwrap(self, wrapped: bytes, context: str) -> bytes | None:
        """None if another key wrapped it."""


def seal(key: bytes, data: bytes, bound_to: bytes) -> bytes:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, data, bound_to)


def unseal(key: bytes, sealed: bytes | memoryview, bound_to: bytes) -> bytes | None:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    try:
        return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], bound_to)
    except (InvalidTag, ValueError):
        return None


def derive(secret: bytes, purpose: str) -> bytes:
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    return HKDF(SHA256(), KEY_BYTES, None, f"stateward {purpose}".encode()).derive(secret)


class LocalKey:
    def __init__(self, secret: str) -> None:
        if len(secret) < _SHORTEST_SECRET:
            raise InvalidInputError(
                "The encryption key is too short to be safe. Use the output of "
                "`openssl rand -base64 32`."
            )
        self._key = derive(os.fsencode(secret), "wrapping")

    def wrap(self, data_key: bytes, context: str) -> bytes:
        return seal(self._key, data_key, context.encode())

    def unwrap(self, wrapped: bytes, context: str) -> bytes | None:
        return unseal(self._key, wrapped, context.encode())


def master_key(name: str) -> MasterKey:
    if is_kms(name):
        from stateward.log.kms import KmsKey

        return KmsKey(name)
    return LocalKey(name)


def unwrap(masters: Sequence[MasterKey], wrapped: bytes, context: str, what: str) -> bytes:
    for master in masters:
        if data_key := master.unwrap(wrapped, context):
            return data_key
    if not masters:
        raise missing_key(what)
    raise EncryptionKeyError(
        f"{what} is encrypted with another key. Set STATE_ENCRYPTION_KEY to the current "
        "one. To change keys, put the old one in STATE_ENCRYPTION_OLD_KEYS and run "
        "`stateward key rotate`."
    )


def missing_key(what: str) -> EncryptionKeyError:
    return EncryptionKeyError(f"{what} is encrypted. Set STATE_ENCRYPTION_KEY to its key.")


class Keyring:
    """A store's data keys by id. The last one seals; all of them open."""

    def __init__(self, data_keys: Sequence[bytes] = (), *, is_under_old_key: bool = False) -> None:
        self.is_under_old_key = is_under_old_key
        self.keys = {sha256(key).hexdigest()[:12]: key for key in data_keys}
        self.current = next(reversed(self.keys), "")

    @cached_property
    def _signing(self) -> dict[str, bytes]:
        return {name: derive(key, "signing") for name, key in self.keys.items()}

    @classmethod
    def open(cls, stored: Keys, masters: Sequence[MasterKey], store: str) -> "Keyring":
        by_first = masters[0].unwrap(stored.wrapped, store) if masters[1:] else None
        current = by_first or unwrap(masters[1:] or masters, stored.wrapped, store, "The store")
        earlier = unseal(current, stored.earlier, store.encode())
        if earlier is None:
            raise EncryptionKeyError("The store's list of keys is damaged. Restore it from a copy.")
        keys = [earlier[at : at + KEY_BYTES] for at in range(0, len(earlier), KEY_BYTES)]
        return cls([*keys, current], is_under_old_key=bool(masters[1:]) and not by_first)

    def extended(self, master: MasterKey, store: str) -> Keys:
        """These keys and a new one, as a record that `master` alone can open."""
        new = os.urandom(KEY_BYTES)
        return Keys(
            master.wrap(new, store), seal(new, b"".join(self.keys.values()), store.encode())
        )

    def sign(self, message: bytes, key_id: str = "") -> str:
        key_id = key_id or self.current
        return f"{key_id}:{hmac.digest(self._signing[key_id], message, 'sha256').hex()}"

    def verifies(self, message: bytes, signature: str) -> bool:
        key_id = signature.partition(":")[0]
        return key_id in self.keys and hmac.compare_digest(
            self.sign(message, key_id).encode(), signature.encode()
        )


def is_kms(name: str) -> bool:
    return name.startswith(("arn:aws", "alias/", "awskms:"))
