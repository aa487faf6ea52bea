"""Turns records into a store's commits and back, with its id, keys and compression."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.structs import replace

from stateward._util.clock import Clock, to_milliseconds
from stateward._util.decoding import UNDECODABLE
from stateward.errors import EncryptionKeyError, StateConflictError
from stateward.log.acting import named
from stateward.log.backend import Backend, damaged
from stateward.log.commit import Body, Commit, assemble, compress, digest, frame, unframe
from stateward.log.keys import Keyring, MasterKey, missing_key, seal, unseal
from stateward.log.records import FORMAT, Actor, Blob, Header, Record
from stateward.log.screening import screen

META = "meta"
"""The stream with the store's id and wrapped keys. It is the only one that is never sealed."""

WORTH_COMPRESSING = 512
# A disk writes whole pages, so shrinking less than half of one spares it little and takes as long.
WORTH_COMPRESSING_ON_DISK = 2000
_WORTH_READING = 1_000_000
_SALT_BYTES = 16
_ACTOR = b"actor"
_ACTOR_BLOCK = 64


class Codec:
    def __init__(
        self,
        backend: Backend,
        masters: Sequence[MasterKey],
        compression: str,
        actor: Actor,
        reload_keys: Callable[[], None],
    ) -> None:
        self.backend = backend
        self.clock: Clock = backend.clock
        self.masters = masters
        self._actor = actor
        self.store_id = ""
        self.keyring = Keyring()
        self.sealing = False
        """True while a plain store is being sealed: the one time that both kinds are read."""
        # A missing extra must show now, not at the first large commit: an effect's result, say.
        compress(b"", compression)
        self._compression = compression
        self._reload_keys = reload_keys
        self._sealed_actor = lru_cache(64)(_seal_actor)
        self._opened_actor = lru_cache(64)(_open_actor)
        is_local = backend.guarantees.local
        self._plain_below = WORTH_COMPRESSING_ON_DISK if is_local else WORTH_COMPRESSING
        if backend.guarantees.browsable and not masters:
            self._plain_below = min(_WORTH_READING, backend.guarantees.max_commit_bytes // 2)

    def encode(
        self, stream: str, position: int, parent: str, records: Sequence[Record[Any]]
    ) -> tuple[Commit, bytes]:
        screen(stream, records, sealed=bool(self.masters))
        lines = [record.encode() for record in records]
        header = self._header(stream, position, parent, lines)
        commit = self.with_actor(Commit(header, msgspec.json.encode(header), lines, records))
        body = b"\n".join(lines) + b"\n"
        codec = "none" if len(body) < self._plain_below else self._compression
        return commit, frame(commit.header_line, body, codec, self.keyring.keys.get(header.key))

    def decode(self, stream: str, position: int, data: bytes) -> Commit:
        try:
            header, header_line, body = self._unframe(stream, position, data)
            lines = bytes(body).split(b"\n", len(header.digests))
            if lines.pop() or not all(lines):
                raise ValueError("it does not hold the records that its header lists")
            return self.with_actor(assemble(header, header_line, lines))
        except ValueError as error:
            raise damaged(stream, position, error) from error

    def with_actor(self, commit: Commit) -> Commit:
        """The commit as readers have it: its header has the actor that was sealed."""
        header = commit.header
        if not (header.sealed_actor and (key := self.keyring.keys.get(header.key))):
            return commit
        if not (actor := self._opened_actor(key, header.sealed_actor)):
            raise damaged(header.stream, header.position, "its actor is malformed")
        return Commit(
            replace(header, actor=actor), commit.header_line, commit.lines, commit.records
        )

    def put_blob(self, owner: str, data: bytes, label: str = "", *, packed: bool = True) -> Blob:
        name = f"blobs/{owner}/{label}{os.urandom(12).hex()}"
        body = os.urandom(_SALT_BYTES) + data
        header = self._header(name, 1, "", [body])
        key, codec = self.keyring.keys.get(header.key), self._compression if packed else "none"
        try:
            self.backend.save(name, 0, frame(msgspec.json.encode(header), body, codec, key))
        except StateConflictError:  # A compaction has taken its first shards for orphans.
            return self.put_blob(owner, data, label, packed=packed)
        return Blob(name, header.digests[0])

    def get_blob(self, blob: Blob) -> bytes | None:
        """None if it is gone."""
        content = self.blob_named(blob.name, blob.digest)
        return None if content is None else bytes(content)

    def blob_named(self, name: str, expected: str | None = None) -> memoryview | None:
        """One that no record points to has no `expected` digest, only its checksum and seal."""
        if not (commits := self.backend.load(name, 0, 1).commits):
            return None
        try:
            body = self._unframe(name, 1, commits[0])[2]
        except ValueError as error:
            raise damaged(name, 1, error) from error
        if expected is not None and digest(body) != expected:
            raise damaged(name, 1, "it does not match its digest")
        return memoryview(body)[_SALT_BYTES:]

    def _header(self, stream: str, position: int, parent: str, lines: Sequence[bytes]) -> Header:
        actor, key = named(self._actor), "" if stream == META else self.keyring.current
        return Header(
            format=FORMAT,
            store=self.store_id,
            stream=stream,
            id=os.urandom(8).hex(),
            position=position,
            parent=parent,
            time=to_milliseconds(self.clock.now()),
            # `meta` stays readable if the store is sealed later.
            actor=Actor() if self.masters or stream == META else actor,
            digests=[digest(line) for line in lines],
            key=key,
            sealed_actor=self._sealed_actor(self.keyring.keys[key], actor) if key else b"",
        )

    def _unframe(self, stream: str, position: int, data: bytes) -> tuple[Header, bytes, Body]:
        header, header_line, body = unframe(data, self._key_for)
        if (header.stream, header.position) != (stream, position):
            raise ValueError(f"it holds the commit for {header.stream!r} at {header.position}")
        if stream != META and self.store_id not in ("", header.store):
            raise ValueError("it belongs to another store")
        return header, header_line, body

    def _key_for(self, header: Header) -> bytes | None:
        if not header.key:
            if self.masters and header.stream != META and not self.sealing:
                raise unsealed(f"{header.stream} at position {header.position}")
            return None
        if not self.masters:
            raise missing_key("The store")
        if header.key not in self.keyring.keys and header.stream != META:
            self._reload_keys()
        if header.key not in self.keyring.keys:
            raise ValueError("it is encrypted with a key that the store does not list")
        return self.keyring.keys[header.key]


def _seal_actor(key: bytes, actor: Actor) -> bytes:
    text = msgspec.json.encode(actor)
    # Among a few known people, the length of a name would tell who it is.
    return seal(key, text + b" " * (-len(text) % _ACTOR_BLOCK), _ACTOR)


def _open_actor(key: bytes, sealed: bytes) -> Actor | None:
    try:
        return msgspec.json.decode(unseal(key, sealed, _ACTOR) or b"", type=Actor)
    except UNDECODABLE:
        return None


def unsealed(what: str) -> EncryptionKeyError:
    return EncryptionKeyError(
        f"An encryption key is set, but {what} is not encrypted, so anyone could have written it. "
        "If you trust what the store holds, run `stateward key seal`; otherwise unset the key."
    )
