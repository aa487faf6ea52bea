"""The one notifier, for pauses, integrity failures, blocked keys and sync alerts."""

from stateward.redact import redact
from stateward.telemetry import logger


class Notifier:
    """Logs each alert, and posts it to a webhook if there is one.

    The body is `{"text", "event"}`, which Slack and its imitators accept as it is.
    """

    def __init__(self, webhook: str = "") -> None:
        self.webhook = webhook

    def alert(self, event: str, text: str) -> bool:
        """Returns whether a webhook took it. It never raises: an alert must not mask its cause."""
        text = redact(text).encode(errors="replace").decode()
        logger("alerts").info("%s: %s", event, text)
        if not self.webhook:
            return False
        import html

        import httpx

        # Slack reads <...> as a mention or a link.
        body = {"text": html.escape(text, quote=False), "event": event}
        try:
            httpx.post(self.webhook, json=body, timeout=3).raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            # The error's own text holds the URL, which is the secret.
            logger("alerts").warning("The alert was not delivered (%s).", type(error).__name__)
            return False
        return True
