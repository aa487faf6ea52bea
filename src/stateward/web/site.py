"""What every view works with."""

from collections import deque
from typing import NamedTuple

from flask import current_app, request

from stateward.engine import Engine
from stateward.errors import StatewardError
from stateward.memory.survey import Survey
from stateward.memory.types import AgentContext
from stateward.web.policy_file import PolicyFile

_HTTP_STATUS = {2: 400, 3: 404, 4: 409, 5: 403, 75: 503}


class Notice(NamedTuple):
    text: str
    remedy: str = ""


class Site:
    """`caller` is who the policy sees, and `by` who the audit names for an answer."""

    def __init__(
        self, engine: Engine, caller: AgentContext, by: str, policy_file: PolicyFile
    ) -> None:
        self.engine = engine
        self.caller = caller
        self.by = by or str(engine.log.actor)
        self.policy_file = policy_file
        self.notices: deque[Notice] = deque()
        """What an action did. The next page shows it."""
        self._config: bytes | None = None

    def survey(self) -> Survey:
        return Survey(self.engine.gate, self.caller)

    def follow_policy(self) -> None:
        """Keeps the gate judging as a command that started now would."""
        if (data := self.policy_file.read()) != self._config:
            self.engine.gate.adopt(self.policy_file.config_in(data).policy)
            self._config = data


def site() -> Site:
    current: Site = current_app.extensions["stateward"]
    return current


def argument(name: str) -> str:
    """Names travel in the query: a path would not keep `..`, nor a form a line break."""
    return request.args.get(name, "")


def http_status(error: StatewardError) -> int:
    return _HTTP_STATUS.get(error.exit_status, 500)
