import logging

import httpx
import pytest
from support.webhook import Webhook

from stateward._observe.notify import Notifier, post
from stateward.errors import EffectNotDoneError


def test_the_webhooks_address_reaches_no_log(caplog):
    with Webhook() as webhook, caplog.at_level(logging.INFO):
        assert Notifier(f"{webhook.url}/T0/B0/hush\n").alert("paused", "Look")
        httpx.post(webhook.url, json={})
    assert webhook.bodies[0] == {"text": "Look", "event": "paused"}
    assert "hush" not in caplog.text
    assert [record.name for record in caplog.records] == ["stateward.alerts", "httpx"]


@pytest.mark.parametrize("address", ["hush", "http://127.0.0.1:hush", "http://hush..\u200b/"])
def test_an_address_that_cannot_be_right_fails_nothing(address, caplog):
    assert not Notifier(address).alert("paused", "Look")
    assert "not reached" in caplog.text and "hush" not in caplog.text


@pytest.mark.parametrize("fault", [httpx.ConnectTimeout, httpx.ProxyError])
def test_a_message_that_never_left_is_not_in_doubt(fault, monkeypatch):
    def fail(*arguments, **options):
        raise fault("no connection")

    monkeypatch.setattr(httpx.Client, "post", fail)
    with pytest.raises(EffectNotDoneError, match=fault.__name__):
        post("http://127.0.0.1:1/hook", "notify", "Look", timeout=1)
