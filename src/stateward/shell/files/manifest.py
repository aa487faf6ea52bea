"""What a snapshot holds. This is a stored format.

The manifest is a JSON object with a list of entries for each named path. A snapshot's reference
names a small JSON blob, `_Root`, which holds a short manifest itself and lists the chunks of a
long one. So a small change to a large tree stores little of its manifest again.
"""

import io
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from stateward.errors import StateIntegrityError
from stateward.shell.files.chunks import Chunk, Chunks, digest

_VERSION = 1
_CHUNK_BYTES = 16 * 1024
_SHORT_BYTES = 64 * 1024


class Entry(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    path: bytes
    """Below the named path, with `/` between parts. Empty for the named path itself."""

    kind: Literal["file", "folder", "link"]
    mode: int = 0
    modified_ns: int = 0
    target: bytes = b""
    chunks: list[Chunk] = []


Trees = dict[str, list[Entry]]
"""Entries by named path. A folder comes before what it holds; a missing path has no entries."""


class _Root(Struct):
    version: int
    seed: int = 0
    manifest: list[Chunk] = []
    short: Raw = Raw(b"null")


def write_manifest(chunks: Chunks, trees: Trees) -> str:
    """Stores nothing, and returns the same reference, if `chunks` has met these very trees."""
    chunks.flush()
    data = msgspec.json.encode(trees)
    head = _Root(_VERSION, chunks.seed)
    if len(data) <= _SHORT_BYTES:
        head.short = Raw(data)
    else:
        head.manifest = chunks.write(io.BytesIO(data), len(data), _CHUNK_BYTES)
        chunks.flush()
    root = msgspec.json.encode(head)
    if digest(root) not in chunks.roots:
        chunks.roots[digest(root)] = chunks.blobs.attach(root)
    return chunks.roots[digest(root)]


def read_manifest(chunks: Chunks, reference: str) -> Trees:
    """Also teaches `chunks` where the snapshot's chunks are, and how they were cut."""
    try:
        stored = chunks.blobs.fetch(reference)
        root = msgspec.json.decode(stored, type=_Root)
        if root.version != _VERSION:
            raise StateIntegrityError(
                f"The snapshot {reference} has format {root.version}. Upgrade Stateward to read it."
            )
        parts = dict(chunks.read(root.manifest))
        data = b"".join(parts[chunk.digest] for chunk in root.manifest)
        trees = msgspec.json.decode(data or root.short, type=Trees)
    except msgspec.DecodeError as error:
        raise StateIntegrityError(f"The snapshot {reference} is damaged: {error}.") from error
    for entries in trees.values():
        _check(entries, reference)
        chunks.learn(chunk for entry in entries for chunk in entry.chunks)
    chunks.learn(root.manifest)
    chunks.roots[digest(stored)] = reference
    chunks.seed = root.seed % 2**63
    return trees


def _check(entries: list[Entry], reference: str) -> None:
    """Every entry lies directly in a folder of the same tree, and so never behind a link."""
    kinds: dict[bytes, str] = {}
    for entry in entries:
        folder, _, name = entry.path.rpartition(b"/")
        is_inside = kinds.get(folder) == "folder" and name not in (b"", b".", b"..")
        if (
            (not is_inside if kinds else entry.path)
            or entry.path in kinds
            or entry.path.startswith(b"/")
            or b"\0" in entry.path + entry.target
            or not 0 <= entry.mode <= 0o777
            or abs(entry.modified_ns) >= 2**63
        ):
            raise StateIntegrityError(
                f"The snapshot {reference} has an entry that Stateward would not write, "
                f"{entry.path.decode(errors='replace')!r}. Nothing was restored."
            )
        kinds[entry.path] = entry.kind
