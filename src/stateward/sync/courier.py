"""Turns what one side has to say into a message that is safe to send, and back."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stateward._util.clock import Clock, iso, to_milliseconds
from stateward._util.redact import storable
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateExpiredError,
    StatewardError,
)
from stateward.log.records import Event, Record
from stateward.runs.attempt import Attempt
from stateward.sync import keys, messages
from stateward.sync.identity import Identity
from stateward.sync.messages import Content, Header, Kind, Label, Order, Outcome
from stateward.sync.network import Network
from stateward.sync.plan import check_name
from stateward.sync.settings import Peer, Settings
from stateward.values import dumps

_MAX_INLINE_BYTES = 40_000
"""What is left of a message after base64, the header and an identity token."""


class Letter(Struct, frozen=True):
    """One message, as it travels and as it reads."""

    wire: str
    header: Header
    label: Label
    body: Order | Outcome
    parcel: str
    key: bytes

    def __repr__(self) -> str:
        return f"Letter({self.header})"

    def transfer(self, side: Literal["sent", "received"], time: float, note: str = "") -> Event:
        header, outcome = self.header, self.body if isinstance(self.body, Outcome) else None
        fields = {
            "transaction": header.transaction,
            "name": self.label.name,
            "source": header.sender,
            "target": header.receiver,
            "side": side,
            "kind": header.kind,
            "round": self.label.round,
            "time": to_milliseconds(time),
            "digest": messages.digest(self.wire.encode()),
            "bytes": len(self.wire),
            "transport": header.transport,
            "by_reference": bool(self.parcel),
            "outcome": outcome.verdict if outcome else "",
            "detail": storable(outcome.detail) if outcome else "",
            "note": note,
        }
        return Event("transfer", dumps(fields))


class Courier:
    def __init__(self, settings: Settings, network: Network, clock: Clock) -> None:
        self._settings = settings
        self._network = network
        self._clock = clock
        self._identity = Identity(settings.issuer, clock)

    def write(
        self,
        peer: Peer,
        key: bytes,
        transaction: str,
        label: Label,
        body: Order | Outcome,
        expires: float,
    ) -> Letter:
        assert peer.transport
        kind: Kind = "reply" if isinstance(body, Outcome) else label.asks
        sender, now, name = self._settings.own, self._clock.now(), keys.identifier(key)
        header = Header(
            kind, sender, peer.repository, transaction, peer.transport, now, expires, name
        )
        data = msgspec.json.encode(body)
        content = Content(label, data.decode())
        if len(msgspec.json.encode(content)) > _MAX_INLINE_BYTES:
            parcel = messages.wrap_parcel(data, key, header, label)
            content = Content(label, parcel=messages.digest(parcel))
            self._network.put(_target(header), content.parcel, parcel)
        token = self._identity.token(messages.audience(header, content))
        wire = messages.close(header, replace(content, identity=token), key)
        return Letter(wire, header, label, body, content.parcel, key)

    def read(self, wire: str, peer: Peer, ring: list[bytes]) -> Letter:
        """Raises unless `peer` wrote exactly this, to us, and it still holds."""
        header = messages.peek(wire)
        if (header.sender, header.receiver) != (peer.repository, self._settings.own):
            raise StateAccessDeniedError(
                f"The message is for {header.receiver}, and this is {self._settings.own}."
            )
        content, key = messages.open_(wire, ring)
        if self._clock.now() >= header.expires:
            raise StateExpiredError(f"The message expired at {iso(header.expires)}. It is ignored.")
        self._identity.check(content.identity, messages.audience(header, content), header, peer)
        check_name(content.label.name, "The target's name")
        if not re.fullmatch(r"[0-9a-f]{8}([0-9a-f]{64})?", content.label.instance + content.parcel):
            raise InvalidInputError("The message is malformed.")
        data = content.body.encode()
        if content.parcel:
            if (parcel := self._network.get(_target(header), content.parcel)) is None:
                raise StateExpiredError("The message's parcel is gone: a copy of it was handled.")
            data = messages.unwrap_parcel(parcel, key, header, content)
        body: Order | Outcome = (
            messages.decode(data, Outcome)
            if header.kind == "reply"
            else messages.decode(data, Order)
        )
        return Letter(wire, header, content.label, body, content.parcel, key)

    def discard(self, letter: Letter) -> None:
        """For a letter that has been acted on. A parcel that stays behind is only litter."""
        if letter.parcel:
            with suppress(StatewardError):
                self._network.drop(_target(letter.header), letter.parcel)


def note(attempt: Attempt, events: Sequence[Event]) -> None:
    """Adds to a run's audit trail, without fencing whoever is at work on the run."""
    records: list[Record[Any]] = [attempt.make(event) for event in events]
    if records:
        attempt.stream.append(lambda: records)


def _target(header: Header) -> str:
    return header.sender if header.kind == "reply" else header.receiver
