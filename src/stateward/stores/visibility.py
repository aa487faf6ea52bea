"""Keeps plain state out of a public repository, where the whole world could read it."""

import os
import re
import time
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path
from urllib.parse import urlsplit

from stateward.config import Config, cache_folder
from stateward.errors import (
    EncryptionKeyError,
    StateAccessDeniedError,
    StateNotFoundError,
    StateServiceUnavailableError,
)
from stateward.github import runtime

# Making a repository public shows all that was written before, so a stale "private" costs little.
_REMEMBERED_SECONDS = 3600
_REMEDY = (
    "Set STATE_ENCRYPTION_KEY to the output of `openssl rand -base64 32` (in Actions, from a "
    "secret), and run `stateward key seal` if there is state already. If all of the state may be "
    "public, set `encryption: {enabled: false}` under `state_persistence:` in the config."
)


def require_key_if_public(url: str, config: Config) -> None:
    """Call it before plain state is first written to the store at `url`."""
    if would_publish(url, config):
        raise EncryptionKeyError(
            f"The repository is public and there is no key, so nothing was written. {_REMEDY}"
        )


def would_publish(url: str, config: Config) -> bool:
    """Whether the world could read plain state there, though the config has not allowed that."""
    return config.state_persistence.encryption.enabled is not False and is_public(url)


def is_public(url: str) -> bool:
    """Whether the store is in a public repository on GitHub."""
    if url.lower().startswith("artifact:"):
        return bool(_by_event())
    if url.lower().startswith("github-"):
        named = re.match(r"[\w-]+:(?://)?([\w-]+/[\w.-]+?)(?:\.git)?(?:[/#?]|$)", url)
        return _by_name(named[1] if named else _own())
    if not url.lower().startswith("git+"):
        return False
    from stateward.stores.git.remote import Address

    address = Address.parse("git" + url[3:])
    host = re.escape(urlsplit(_server()).hostname or _server())
    place = rf"(?i)(?:\w+://)?(?:[^/@]*@)?(?:www\.|ssh\.)?{host}(?::\d+/|[:/]/?)"
    named = re.fullmatch(rf"{place}([\w.-]+/[\w.-]+?)(?:\.git)?/*", address.resolve().url)
    if named:
        return _by_name(named[1])
    is_own = address.location in ("origin", f"{_server()}/{_own()}")
    return is_own and bool(_by_event())


def _by_event() -> bool | None:
    """Whether the running job's repository is public, if its event says."""
    described = runtime.event().get("repository") if runtime.in_actions() else None
    private = described.get("private") if isinstance(described, dict) else None
    return not private if isinstance(private, bool) else None


def _by_name(name: str) -> bool:
    known = _by_event() if name.lower() == _own().lower() else None
    return _ask(name) if known is None else known


def _ask(name: str) -> bool:
    api = os.environ.get("GITHUB_API_URL") or "https://api.github.com"
    if str(urlsplit(api).hostname).removeprefix("api.") != urlsplit(_server()).hostname:
        return False  # That is some other host's API.
    note = None
    with suppress(OSError):
        note = Path(cache_folder("private"), sha256(f"{api} {name}".encode()).hexdigest()[:32])
        if 0 <= time.time() - note.stat().st_mtime < _REMEMBERED_SECONDS:
            return False
    if _fetch(api, name):
        return True
    if note:
        with suppress(OSError):
            note.touch()
    return False


def _fetch(api: str, name: str) -> bool:
    from stateward.github.client import GitHubClient

    # A token that is refused says nothing about the repository, but a stranger's view does.
    for token in dict.fromkeys([runtime.token(), ""]):
        with closing(GitHubClient(token, api_url=api, max_wait=10)) as client:
            try:
                return client.get(f"/repos/{name}").get("private") is False
            except StateNotFoundError:
                return False
            except StateAccessDeniedError:
                continue
            except StateServiceUnavailableError as error:
                raise StateServiceUnavailableError(
                    f"There is no key, and GitHub did not say whether {name} is public: {error} "
                    f"{_REMEDY}"
                ) from error
    return False


def _server() -> str:
    return (os.environ.get("GITHUB_SERVER_URL") or "https://github.com").rstrip("/")


def _own() -> str:
    return os.environ.get("GITHUB_REPOSITORY", "")
