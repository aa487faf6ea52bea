"""One file in the Actions cache (service version 2).

A cache only saves time, so a miss, a refusal or an outage is reported and never raised. Pull
requests from forks can read the cache: keep secrets out of it, and verify what comes back.
"""

import gzip
import hashlib
import io
import logging
import os
import zlib
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from stateward._util.clock import Clock
from stateward.errors import StatewardError
from stateward.github.results import Results, field
from stateward.github.transport import Transport

MAX_BYTES = 500_000_000
# An entry is found only under its version, so `actions/cache` and this module never meet.
_VERSION = hashlib.sha256(b"stateward: one gzip file").hexdigest()
_log = logging.getLogger("stateward")


def save(
    path: str | os.PathLike[str],
    key: str,
    *,
    environment: Mapping[str, str] = os.environ,
    clock: Clock | None = None,
) -> bool:
    """Returns whether the file was stored. An entry never changes, so each save needs a new key."""
    entry = {"key": key, "version": _VERSION}
    try:
        with closing(_service(environment, clock)) as service:
            if os.path.getsize(path) > MAX_BYTES:
                raise StatewardError(f"it is larger than {MAX_BYTES:,} bytes")
            reply = service.call("CreateCacheEntry", entry)
            if url := field(reply, "signed_upload_url"):
                content = gzip.compress(Path(path).read_bytes(), compresslevel=1)
                service.put(url, content, "application/gzip")
                final = {**entry, "size_bytes": str(len(content))}
                reply = service.call("FinalizeCacheEntryUpload", final)
                if reply.get("ok"):
                    return True
            raise StatewardError(reply.get("message") or "the service refused it")
    except (StatewardError, OSError) as error:
        _log.warning("%s was not saved to the Actions cache: %s", path, error)
        return False


def restore(
    path: str | os.PathLike[str],
    key: str,
    prefixes: Sequence[str] = (),
    *,
    environment: Mapping[str, str] = os.environ,
    clock: Clock | None = None,
) -> str | None:
    """Replaces the file with the entry under `key`, or else the newest under a prefix.

    Returns the key that matched. On a miss it returns None, and the file is as it was.
    """
    query = {"key": key, "restore_keys": list(prefixes), "version": _VERSION}
    try:
        with closing(_service(environment, clock)) as service:
            reply = service.call("GetCacheEntryDownloadURL", query)
            if not (url := field(reply, "signed_download_url")):
                return None
            content = gzip.GzipFile(fileobj=io.BytesIO(service.get(url, MAX_BYTES))).read(MAX_BYTES)
        replace_file(Path(path), content)
    except (StatewardError, OSError, EOFError, zlib.error) as error:
        _log.warning("%s was not restored from the Actions cache: %s", path, error)
        return None
    return str(field(reply, "matched_key") or key)


def replace_file(path: Path, content: bytes) -> None:
    """Leaves the old file or the new one, whenever the process dies. Only its user can read it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.touch(0o600)
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _service(environment: Mapping[str, str], clock: Clock | None) -> Results:
    if not environment.get("ACTIONS_CACHE_SERVICE_V2"):
        raise StatewardError("this job has no access to version 2 of the cache service")
    return Results("CacheService", environment, Transport(clock or Clock(), max_wait=5))
