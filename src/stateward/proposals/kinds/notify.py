"""A message to the webhook that this job is set up with. A proposal cannot name another."""

import html
from typing import Annotated, Any

import httpx
from msgspec import Meta

from stateward import config
from stateward.errors import EffectNotDoneError, StateServiceUnavailableError
from stateward.proposals.kinds.repository import Arguments
from stateward.redact import storable
from stateward.runs.kinds import EffectKind


class Notification(Arguments, frozen=True):
    text: Annotated[str, Meta(max_length=4000, pattern=r"\S")]


def _perform(notification: Notification, *, idempotency_key: str) -> dict[str, Any]:
    if not (webhook := config.load().webhook()):
        raise EffectNotDoneError("There is no webhook. Set STATEWARD_WEBHOOK or `notify.webhook`.")
    # Slack reads <...> as a mention or a link.
    text = html.escape(storable(notification.text), quote=False)
    body = {"text": text, "event": "notify", "id": idempotency_key}
    headers = {"Idempotency-Key": idempotency_key}
    # The library's errors hold the URL, which is the secret.
    try:
        status = httpx.post(webhook, json=body, headers=headers, timeout=20).status_code
    except (httpx.ConnectError, httpx.UnsupportedProtocol, httpx.InvalidURL) as error:
        raise EffectNotDoneError(f"The webhook was not reached ({type(error).__name__}).") from None
    except httpx.HTTPError as error:
        why = f"The webhook did not answer ({type(error).__name__})."
        raise StateServiceUnavailableError(why) from None
    if status >= 300:
        failure = StateServiceUnavailableError if status >= 500 else EffectNotDoneError
        raise failure(f"The webhook answered {status}.")
    return {"status": status}


# A webhook cannot be asked what it has received. Slack ignores the key, so it is not idempotent.
KIND = EffectKind("notify", Notification, _perform, timeout=60)
