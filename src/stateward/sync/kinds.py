"""What an agent may propose: a plan, or a compensation.

Both only record. The job that applies proposals needs neither the key nor the token: the next
`stateward sync resume` does the sending.
"""

from typing import Any

from msgspec import Struct

from stateward.engine import Engine
from stateward.errors import (
    EffectNotDoneError,
    InvalidInputError,
    StateAccessDeniedError,
    StateNotFoundError,
)
from stateward.runs.kinds import EffectKind
from stateward.sync import settings
from stateward.sync.ledger import Ledger
from stateward.sync.orchestrator import allowed
from stateward.sync.plan import parse


class ProposedPlan(Struct, forbid_unknown_fields=True):
    plan: dict[str, Any]


class ProposedCompensation(Struct, forbid_unknown_fields=True):
    transaction: str
    reason: str


def register(engine: Engine) -> None:
    def record_plan(arguments: ProposedPlan, *, idempotency_key: str) -> dict[str, str]:
        try:
            rules = settings.load(engine.config)
            plan, own = allowed(parse(arguments.plan, "The plan"), rules), rules.own
            settings.require_lasting(engine)
        except (InvalidInputError, StateAccessDeniedError) as error:
            raise EffectNotDoneError(str(error)) from error
        id = f"{plan.name[:60]}-{idempotency_key[:12]}"
        ledger = Ledger.find(engine, id, plan) or Ledger.create(engine, id, plan, own)
        ledger.update(lambda ledger, saga: [])
        return {"transaction": id}

    def ask_to_undo(arguments: ProposedCompensation, *, idempotency_key: str) -> dict[str, str]:
        try:
            ledger = Ledger.read(engine, arguments.transaction)
        except (InvalidInputError, StateNotFoundError) as error:
            raise EffectNotDoneError(str(error)) from error
        if ledger.saga().progress.backward:
            return {"transaction": ledger.id, "approve": ""}
        command = ledger.ask_approval(f"compensate {idempotency_key[:12]}", arguments.reason)
        ledger.update(lambda ledger, saga: [])
        return {"transaction": ledger.id, "approve": command}

    engine.kinds.register(EffectKind("sync_plan", ProposedPlan, record_plan, idempotent=True))
    engine.kinds.register(
        EffectKind("sync_compensate", ProposedCompensation, ask_to_undo, idempotent=True)
    )
