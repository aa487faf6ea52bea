"""A message to the webhook that this job is set up with. A proposal cannot name another."""

from typing import Annotated, Any

from msgspec import Meta

from stateward._observe.notify import post
from stateward._util.redact import storable
from stateward.errors import EffectNotDoneError
from stateward.proposals.kinds.repository import Arguments
from stateward.runs.kinds import EffectKind


class Notification(Arguments, frozen=True):
    text: Annotated[str, Meta(max_length=4000, pattern=r"\S")]


def kind(webhook: str) -> EffectKind:
    def perform(notification: Notification, *, idempotency_key: str) -> dict[str, Any]:
        if not webhook:
            why = "There is no webhook. Set STATEWARD_WEBHOOK or `notify.webhook`."
            raise EffectNotDoneError(why)
        text = storable(notification.text)
        return {"status": post(webhook, "notify", text, timeout=20, key=idempotency_key)}

    # A webhook cannot be asked what it has received, and Slack ignores the key: not idempotent.
    return EffectKind("notify", Notification, perform, timeout=60)
