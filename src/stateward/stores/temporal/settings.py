"""Where the Temporal store is: from the URL, then from Temporal's own variables and profile."""

import re
from urllib.parse import urlsplit

from msgspec import Struct
from temporalio.envconfig import ClientConfigProfile
from temporalio.service import TLSConfig

from stateward.errors import InvalidInputError
from stateward.stores.address import Address, is_loopback

_OPTIONS = ("task_queue", "namespace", "worker", "tls")
_EXAMPLE = "temporal://HOST:7233/NAMESPACE?task_queue=QUEUE"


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
    given = Address(url, _EXAMPLE, known=_OPTIONS)
    options = given.options
    if given.user or given.password:
        raise InvalidInputError("A Temporal URL takes no credentials. Set TEMPORAL_API_KEY.")
    if given.hosts and len(given.endpoints(7233)) > 1:
        raise given.invalid("names several hosts, but Temporal has one address")
    if empty := [name for name, value in options.items() if not value.strip()]:
        raise given.invalid(f"leaves the option {empty[0]} empty")
    worker = options.get("worker", "embedded").strip().lower()
    if worker not in ("embedded", "external"):
        raise given.invalid("needs worker=embedded or worker=external")
    try:
        profile = ClientConfigProfile.load()
        tls = profile.to_client_connect_config().get("tls")
        address = given.hosts or profile.address or "localhost"
        local = is_loopback(urlsplit(f"//{address}").hostname or "")
    except (ValueError, RuntimeError, OSError) as error:
        raise InvalidInputError(
            f"Cannot read Temporal's profile or the TEMPORAL_* variables: {error}"
        ) from error
    namespace, repository = _names(given.path, options.get("namespace", ""))
    return Settings(
        address=address if re.search(r":\d+$", address) else f"{address}:7233",
        namespace=namespace or profile.namespace or "default",
        repository=repository,
        task_queue=options.get("task_queue", "stateward"),
        embedded_worker=worker == "embedded",
        timeout=given.timeout,
        tls=given.switch("tls", not local if tls is None else bool(tls)) and (tls or True),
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
