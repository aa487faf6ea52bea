"""Back ends, chosen by URL. Each module has `connect(url)`, and is imported only when used."""

import re
from importlib import import_module

from stateward._util import forks
from stateward._util.extras import needs
from stateward._util.redact import bare_url as redact
from stateward.errors import InvalidInputError
from stateward.stores.protocol import Guarantees, Note, Page, StateStoreClient

__all__ = ["Guarantees", "Note", "Page", "StateStoreClient", "connect", "redact"]

# Scheme: module, and the extra that brings its driver.
_SCHEMES = {
    "sqlite": ("sqlite", ""),
    "git": ("git", ""),
    "artifact": ("artifact", ""),
    "postgresql": ("postgres", "postgres"),
    "postgres": ("postgres", "postgres"),
    "redis": ("redis", "redis"),
    "rediss": ("redis", "redis"),
    "s3": ("s3", "s3"),
    "etcd": ("etcd", "etcd"),
    "temporal": ("temporal", "temporal"),
    "github-issues": ("github_issues", ""),
    "github-project": ("github_project", ""),
    "langgraph": ("langgraph", "langgraph"),
}


def connect(url: str) -> StateStoreClient:
    """Makes a client. It reaches the back end on first use, so a store that is down opens."""
    scheme = _scheme(url)
    module, extra = _SCHEMES[scheme]
    with needs(extra, f"The {scheme} store"):
        store: StateStoreClient = import_module(f"{__name__}.{module}").connect(
            scheme + url[len(scheme) :]
        )
    forks.confine(store)
    return store


def extra_for(url: str) -> str:
    """The extra that brings the store's driver, if it needs one."""
    return _SCHEMES[_scheme(url)][1]


def _scheme(url: str) -> str:
    match = re.match(r"([A-Za-z0-9-]+)[+:]", url)
    if not match or match[1].lower() not in _SCHEMES:
        raise InvalidInputError(
            f"{redact(url)!r} is not a store URL. Write one like sqlite:///state.db or "
            f"git+https://github.com/OWNER/REPO. The schemes are: {', '.join(_SCHEMES)}."
        )
    return match[1].lower()
