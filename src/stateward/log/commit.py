"""A commit's bytes. Everything here takes values and returns values.

    {header}            one line of JSON; its SHA-256 is the commit's hash
    CHECKSUM CODEC      over all the rest, so that damage shows in the last commit too
    body                a record on each line; compressed as a whole, then sealed

Sealing binds the body to the header, so its tag authenticates the whole commit. The functions
raise `ValueError` on damage, and their caller adds the stream and position.
"""

import zlib
from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import Any

import msgspec

from stateward._util.decoding import UNDECODABLE
from stateward._util.extras import needs
from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.log.keys import seal, unseal
from stateward.log.records import FORMAT, Header, Record, decode_record

MAX_BODY_BYTES = 256_000_000
_GZIP = 16 + zlib.MAX_WBITS
_SMALL_BITS = 12
_LONGEST_CODEC = 20

Body = bytes | memoryview
"""A view where that spares copying a large one."""


class _Versioned(msgspec.Struct):
    format: int


_HEADER = msgspec.json.Decoder(Header)


class Commit:
    """`lines` has an entry for each digest; it is empty where the payload was dropped."""

    __slots__ = ("hash", "header", "header_line", "lines", "records")

    def __init__(
        self,
        header: Header,
        header_line: bytes,
        lines: Sequence[bytes],
        records: Sequence[Record[Any]],
    ) -> None:
        self.header = header
        self.header_line = header_line
        self.hash = digest(header_line)
        self.lines = lines
        self.records = records
        for record in records:
            record.header = header


def digest(data: Body) -> str:
    return sha256(data).hexdigest()


def frame(header_line: bytes, body: bytes, codec: str, key: bytes | None) -> bytes:
    if len(body) > MAX_BODY_BYTES:
        raise InvalidInputError(
            f"One commit cannot hold more than {MAX_BODY_BYTES:,} bytes. Write less at a time."
        )
    packed = compress(body, codec) if may_shrink(body) else body
    if len(packed) >= len(body):
        codec, packed = "none", body
    if key:
        packed = seal(key, packed, header_line + codec.encode())
    rest = b"%b\n%b" % (codec.encode(), packed)
    return b"%b\n%b %b" % (header_line, _checksum(header_line, rest), rest)


def envelope(data: bytes) -> tuple[Header, bytes, memoryview]:
    """What can be checked with no key. Returns the header, its line, and the codec and body."""
    header_line = data[: data.find(b"\n") + 1][:-1]
    start = len(header_line) + len(b"\nCHECKSUM ")
    rest = memoryview(data)[start:]
    if data[len(header_line) : start] != b"\n%b " % _checksum(header_line, rest):
        raise ValueError("its checksum does not match")
    return parse_header(header_line), header_line, rest


def unframe(data: bytes, key_for: Callable[[Header], bytes | None]) -> tuple[Header, bytes, Body]:
    """Returns the header, its line and the body."""
    header, header_line, rest = envelope(data)
    body: Body
    codec, body = first_line(rest, _LONGEST_CODEC)
    if key := key_for(header):
        opened = unseal(key, body, header_line + codec)
        if opened is None:
            raise ValueError("its MAC does not match, so it was altered")
        body = opened
    return header, header_line, body if codec == b"none" else decompress(body, codec.decode())


def first_line(data: memoryview, longest: int = 512) -> tuple[bytes, memoryview]:
    """A short line, and what follows it, which is not copied."""
    line = bytes(data[:longest]).partition(b"\n")[0]
    return line, data[len(line) + 1 :]


def parse_header(line: bytes) -> Header:
    try:
        try:
            header = _HEADER.decode(line)
            if 1 <= (version := header.format) <= FORMAT:
                return header
        except msgspec.ValidationError:
            version = msgspec.json.decode(line, type=_Versioned).format
    except UNDECODABLE as error:
        raise ValueError(f"its header is malformed ({error})") from error
    if version <= FORMAT:
        raise ValueError("its header is malformed")
    raise StateIntegrityError(
        f"The store is in format {version}, and this version reads up to format {FORMAT}. "
        "Upgrade Stateward."
    )


def assemble(header: Header, header_line: bytes, lines: Sequence[bytes]) -> Commit:
    """Checks each payload that is present against its digest."""
    if len(lines) != len(header.digests):
        raise ValueError("its header counts other records than it holds")
    records = []
    for line, expected in zip(lines, header.digests, strict=True):
        if line:
            if digest(line) != expected:
                raise ValueError("a record does not match its digest")
            records.append(decode_record(line))
    return Commit(header, header_line, lines, records)


def compress(body: bytes, codec: str) -> bytes:
    if codec == "gzip" and len(body) < 2**_SMALL_BITS:
        # Clearing zlib's full tables takes several times as long as packing so little.
        packer = zlib.compressobj(6, zlib.DEFLATED, 16 + _SMALL_BITS, 5)
        return packer.compress(body) + packer.flush()
    if codec == "gzip":
        return zlib.compress(body, 6, _GZIP)
    if codec == "zstd":
        return bytes(_zstandard().compress(body))
    return body


def decompress(packed: Body, codec: str, limit: int = MAX_BODY_BYTES) -> bytes:
    if codec == "none":
        return bytes(packed)
    if codec not in ("gzip", "zstd"):
        raise ValueError(f"its compression {codec!r} is unknown")
    zstandard = _zstandard() if codec == "zstd" else None
    try:
        if zstandard:
            if not 0 <= zstandard.frame_content_size(packed) <= limit:
                raise ValueError(f"it expands past {limit:,} bytes")
            return bytes(zstandard.decompress(packed))
        # The trailer states the size, so a bomb is refused before it is unpacked, or at its lie.
        if (size := int.from_bytes(packed[-4:], "little")) > limit:
            raise ValueError(f"it expands past {limit:,} bytes")
        inflater = zlib.decompressobj(_GZIP)
        body = inflater.decompress(packed, size + 1)
    except zstandard.ZstdError if zstandard else zlib.error as error:  # noqa: B030
        raise ValueError(f"it cannot be decompressed ({error})") from error
    if not inflater.eof:
        raise ValueError("it does not have the size that it states")
    return body


def may_shrink(body: bytes) -> bool:
    """Media and archives do not, and gzip is at its slowest on them. A few samples tell."""
    if len(body) < 1_000_000:
        return True
    sample = b"".join(body[at : at + 4096] for at in range(0, len(body), len(body) // 16))
    return len(zlib.compress(sample, 1)) < 0.97 * len(sample)


def _zstandard() -> Any:
    with needs("zstd", "zstd compression"):
        import zstandard
    return zstandard


def _checksum(header_line: bytes, rest: Body) -> bytes:
    return b"%08x" % zlib.crc32(rest, zlib.crc32(header_line))
