"""The one way to a webhook, and the notifier of pauses, damage, blocked keys and sync alerts."""

from typing import TYPE_CHECKING

from stateward._observe.telemetry import logger
from stateward._util.redact import redact
from stateward.errors import EffectNotDoneError, InvalidInputError, StateServiceUnavailableError

if TYPE_CHECKING:
    from logging import LogRecord


class Notifier:
    """Logs each alert, and posts it to a webhook if there is one."""

    def __init__(self, webhook: str = "") -> None:
        self.webhook = webhook

    def alert(self, event: str, text: str) -> bool:
        """Returns whether a webhook took it. It never raises: an alert must not mask its cause."""
        text = redact(text).encode(errors="replace").decode()
        logger("alerts").info("%s: %s", event, text)
        if not self.webhook:
            return False
        try:
            post(self.webhook, event, text, timeout=3)
        except (EffectNotDoneError, StateServiceUnavailableError) as error:
            logger("alerts").warning("The alert was not delivered. %s", error)
            return False
        return True


def post(webhook: str, event: str, text: str, *, timeout: float, key: str = "") -> int:
    """Sends `{"text", "event"}`, which Slack and its imitators accept, and returns the status.

    After `EffectNotDoneError` nothing was delivered; after `StateServiceUnavailableError` it may
    have been. The URL is the secret, so it is kept out of both, and out of httpx's own log.
    """
    import html
    import logging

    import httpx

    from stateward._util.connections import http_client

    def discreet(record: "LogRecord") -> bool:
        return not (isinstance(record.args, tuple) and url in record.args)

    # Slack reads <...> as a mention or a link.
    body = {"text": html.escape(text, quote=False), "event": event}
    body, headers = (body | {"id": key}, {"Idempotency-Key": key}) if key else (body, {})
    unsent = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)
    try:
        url = httpx.URL(webhook.strip())
        logging.getLogger("httpx").addFilter(discreet)
        with http_client(timeout) as client:
            status = client.post(url, json=body, headers=headers).status_code
    except InvalidInputError as error:
        raise EffectNotDoneError(str(error)) from None
    except (*unsent, httpx.InvalidURL, UnicodeError) as error:
        raise EffectNotDoneError(f"The webhook was not reached ({type(error).__name__}).") from None
    except httpx.HTTPError as error:
        why = f"The webhook did not answer ({type(error).__name__})."
        raise StateServiceUnavailableError(why) from None
    finally:
        logging.getLogger("httpx").removeFilter(discreet)
    if status >= 300:
        failure = StateServiceUnavailableError if status >= 500 else EffectNotDoneError
        raise failure(f"The webhook answered {status}.")
    return status
