"""Where the Temporal store is: from the URL, then from Temporal's own variables and profile."""

import re
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct
from temporalio.envconfig import ClientConfigProfile
from temporalio.service import TLSConfig

from stateward.clock import seconds
from stateward.errors import InvalidInputError

_OPTIONS = ("task_queue", "namespace", "worker", "tls", "timeout")
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3}|\[::1\]):\d+", re.IGNORECASE)


class Settings(Struct, frozen=True):
    address: str
    namespace: str
    repository: str
    """Separates stores that share a namespace. Empty for a namespace's only store."""

    task_queue: str
    embedded_worker: bool
    timeout: float
    tls: bool | TLSConfig
    api_key: str | None
    headers: dict[str, str]

    def __repr__(self) -> str:
        """Leaves the credentials out."""
        return f"Temporal at {self.address}, namespace {self.namespace}"


def read_settings(url: str) -> Settings:
    try:
        parts = urlsplit(url)
        profile = ClientConfigProfile.load()
        tls = profile.to_client_connect_config().get("tls")
    except (ValueError, RuntimeError, OSError) as error:
        raise InvalidInputError(
            f"Cannot read the Temporal store's URL or the TEMPORAL_* variables: {error}"
        ) from error
    if "@" in parts.netloc:
        raise InvalidInputError("A Temporal URL takes no credentials. Set TEMPORAL_API_KEY.")
    options = dict(parse_qsl(parts.query, keep_blank_values=True))
    for name, value in options.items():
        if name not in _OPTIONS or not value.strip():
            raise InvalidInputError(
                f"The Temporal store's option {name!r} is unknown or empty. "
                f"The options are: {', '.join(_OPTIONS)}."
            )
    address = parts.netloc or profile.address or "localhost"
    if not re.search(r":\d+$", address):
        address += ":7233"
    if "tls" in options:
        tls = _choice(options, "tls", "true", "false") and (tls or True)
    namespace, repository = _names(unquote(parts.path).strip("/"), options.get("namespace", ""))
    return Settings(
        address=address,
        namespace=namespace or profile.namespace or "default",
        repository=repository,
        task_queue=options.get("task_queue", "stateward"),
        embedded_worker=_choice(options, "worker", "embedded", "external"),
        timeout=seconds(options.get("timeout", 20), "The Temporal store's timeout"),
        tls=not _LOOPBACK.fullmatch(address) if tls is None else tls,
        api_key=profile.api_key,
        headers=dict(profile.grpc_meta),
    )


def _names(path: str, option: str) -> tuple[str, str]:
    """Returns Temporal's namespace and the repository.

    Temporal Cloud allows no slash in a namespace, and a job may seldom create one. So `owner/repo`
    names a store inside a namespace. Like GitHub, it ignores letter case.
    """
    if "/" in option:
        return path, option.strip().lower()
    if path and option and path != option:
        raise InvalidInputError(
            f"The Temporal store's URL names two namespaces, {path!r} and {option!r}. Keep one."
        )
    return path or option, ""


def _choice(options: dict[str, str], name: str, yes: str, no: str) -> bool:
    value = options.get(name, yes).strip().lower()
    if value not in (yes, no):
        raise InvalidInputError(f"The Temporal store's {name} is {yes} or {no}, not {value!r}.")
    return value == yes
