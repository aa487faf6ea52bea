"""The `sync:` section of the config file."""
# ruff: noqa: RUF012 (msgspec copies an empty default for each instance)

import os
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import field
from msgspec.structs import replace

from stateward._engine import Engine
from stateward.clock import seconds
from stateward.config import DEFAULT_STORE, Config, Section, section
from stateward.errors import InvalidInputError, StateAccessDeniedError
from stateward.github.runtime import in_actions
from stateward.sync.plan import check_repository

Transport = Literal["workflow_dispatch", "repository_dispatch", "workflow_call"]

ORCHESTRATOR_WORKFLOW = "stateward-sync.yml"
TARGET_WORKFLOW = "stateward-sync-target.yml"


class Peer(Section, frozen=True):
    """A repository that this one exchanges messages with."""

    repository: str
    transport: Transport | None = None
    workflow: str = ""
    """Its workflow that takes our messages."""
    id: str = ""
    """Its numeric id. With it, a message without an identity token is refused."""
    senders: list[str] = []
    """Its workflows that may send to us, as FILE or FILE@REF. By default, `workflow`."""


class Command(Section, frozen=True):
    run: list[str]
    probe: list[str] = []
    """Exits with 0 if `run` was done for this idempotency key, and with 1 if it was not."""
    env: list[str] = []
    timeout: float | str = "10m"


class Alerts(Section, frozen=True):
    lag: float | str = "5m"
    failure_rate: float = 0.2
    window: float | str = "24h"


class Settings(Section, frozen=True):
    repository: str = ""
    # An orchestrator's.
    targets: list[str | Peer] = []
    transport: Transport = "workflow_dispatch"
    resend: float | str = "4m"
    alerts: Alerts = field(default_factory=Alerts)
    # A target's.
    orchestrator: str | Peer = ""
    branches: list[str] = []
    commands: dict[str, Command] = {}
    # Both.
    issuer: str = "https://token.actions.githubusercontent.com"

    @property
    def own(self) -> str:
        """A called workflow runs as its caller, so there the setting has to say who we are."""
        name = self.repository or os.environ.get("GITHUB_REPOSITORY", "")
        if not name:
            raise InvalidInputError(
                "Which repository is this? Set GITHUB_REPOSITORY, or `repository` under `sync:`."
            )
        return check_repository(name)

    def target(self, repository: str) -> Peer:
        """The first entry of the allowlist that matches."""
        name = check_repository(repository)
        for peer in map(_peer, self.targets):
            if fnmatchcase(name, peer.repository.lower()):
                return replace(
                    peer,
                    repository=name,
                    transport=peer.transport or self.transport,
                    workflow=peer.workflow or TARGET_WORKFLOW,
                )
        raise StateAccessDeniedError(
            f"{repository} is not among the `targets` under `sync:` in .github/stateward.yml."
        )

    def orchestrated_by(self, repository: str) -> Peer:
        peer = _peer(self.orchestrator)
        if peer.repository.lower() != repository:
            raise StateAccessDeniedError(
                f"{repository} is not the `orchestrator` under `sync:` in .github/stateward.yml."
            )
        return replace(peer, repository=repository, workflow=peer.workflow or ORCHESTRATOR_WORKFLOW)


def load(config: Config) -> Settings:
    settings = section(config.sync, Settings, "sync")
    seconds(settings.resend, "sync.resend")
    seconds(settings.alerts.lag, "sync.alerts.lag")
    seconds(settings.alerts.window, "sync.alerts.window")
    if not 0 <= settings.alerts.failure_rate <= 1:
        raise InvalidInputError("sync.alerts.failure_rate is a share between 0 and 1, such as 0.2.")
    for name, command in settings.commands.items():
        seconds(command.timeout, f"sync.commands.{name}.timeout")
        if not command.run or name == "none":
            raise InvalidInputError(f"sync.commands.{name} needs `run`, and a name but `none`.")
    return settings


def require_lasting(engine: Engine) -> None:
    """A side that forgets what it did would do it again."""
    engine.log.require_writable("Work on a transaction")
    if not engine.log.backend.guarantees.arbitrates or (
        in_actions() and engine.url == DEFAULT_STORE
    ):
        raise InvalidInputError(
            "A transaction needs a store that outlives the job and decides between writers. Set "
            "`engine: git` under `state_persistence:`, or use a server."
        )


def _peer(entry: str | Peer) -> Peer:
    return Peer(entry) if isinstance(entry, str) else entry
