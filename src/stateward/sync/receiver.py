"""A target: performs each request once, and undoes it when told to.

Its part in a transaction is a run of its own, made only of effects. `gc` keeps those for ever, so
no replay comes too late to be recognised.

    action N     round N of the request
    cancel       recorded before anything is undone. After it, no action begins
    undo N       round N of the compensation
"""

import math
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from stateward._util.decoding import UNDECODABLE
from stateward._util.redact import storable
from stateward.config import Config
from stateward.errors import (
    InvalidInputError,
    RunFencedError,
    RunPausedError,
    StateUnavailableError,
)
from stateward.runs.attempt import Attempt
from stateward.runs.holders import is_dead
from stateward.runs.ids import first_id
from stateward.runs.internal import InternalRun
from stateward.runs.manager import Opening
from stateward.runs.run import Run
from stateward.state import State, engine_of
from stateward.sync import keys, messages, settings
from stateward.sync.actions import Actions, Deed, Part, RepositoryActions
from stateward.sync.broker import Broker
from stateward.sync.courier import Courier, Letter, note
from stateward.sync.ledger import PREFIX
from stateward.sync.messages import Header, Order, Outcome, Verdict
from stateward.sync.network import GitHubNetwork, Network
from stateward.sync.settings import Transport

_CANCEL = first_id("cancel")
_REPLY_LIFETIME = 86400


class Receiver:
    """Reads its settings from `sync:` in the config, and its key from STATEWARD_SYNC_TARGET_KEY."""

    def __init__(
        self,
        state: State,
        *,
        key: str = "",
        _network: Network | None = None,
        _actions: Actions | None = None,
    ) -> None:
        self._engine = engine_of(state)
        self._clock = self._engine.log.clock
        self._settings = settings.load(self._engine.config)
        self._key = key
        broker = Broker(self._clock, self._settings.own)
        self._network = _network or GitHubNetwork(broker)
        self._actions = _actions or RepositoryActions(self._settings, broker)
        self._courier = Courier(self._settings, self._network, self._clock)

    def receive(self, message: str) -> str:
        """Acts on a request or a cancellation, and returns the sealed reply.

        It returns nothing if another job is at work on the same one. That job will answer.
        """
        reply = self.answer(message)
        return reply.wire if reply else ""

    def reply(self, reply: str) -> None:
        """Sends what `receive` returned."""
        send_reply(self._engine.config, self._network, reply)

    def _open(self, message: str) -> Letter:
        header = messages.peek(message := message.strip())
        if header.kind == "reply":
            raise InvalidInputError("That message is a reply, for the orchestrator to receive.")
        peer = self._settings.orchestrated_by(header.sender)
        return self._courier.read(message, peer, keys.read(keys.TARGET, self._key))

    def answer(self, message: str) -> Letter | None:
        """Like `receive`, with the reply's contents too."""
        letter = self._open(message)
        engine, header, label = self._engine, letter.header, letter.label
        settings.require_lasting(engine)
        name = f"{PREFIX}{header.transaction}:{label.name}:{label.instance}"
        engine.gate.catch_up()
        before = Attempt(engine.gate, name)
        known = _step(letter) in before.fold.results
        late = label.asks == "request" and _CANCEL in before.fold.results
        remark = "duplicate" if known else "late" if late else ""
        received = letter.transfer("received", self._clock.now(), remark)
        if self._busy(before):
            note(before, [received])
            return None
        opening = Opening(
            name=name, resume_from="latest", deadline=math.inf, share="any", of_job=False
        )
        try:
            with InternalRun(engine.runs, opening) as run:
                attempt = run.attempt
                if not known:
                    attempt.lease.hold()  # From here on, no cancellation can slip in unseen.
                if attempt.lease.epoch:  # It goes with the effect's intent.
                    attempt.writer.mention(attempt.make(received))
                outcome = self._act(run, letter)
                if outcome.verdict in ("failed", "undo_failed"):
                    attempt.shortfall = outcome.verdict, storable(outcome.detail)
        except RunFencedError:
            return None
        except RunPausedError as pause:
            if isinstance(pause.__cause__, StateUnavailableError):
                raise pause.__cause__ from None  # The probe will have an answer another time.
            if self._busy(attempt):
                return None
            outcome = Outcome("in_doubt", storable(f"In {header.receiver}: {pause}"))
        peer = self._settings.orchestrated_by(header.sender)
        called = header.transport == "workflow_call"
        peer = replace(peer, transport=(not called and peer.transport) or header.transport)
        expires = self._clock.now() + _REPLY_LIFETIME
        reply = self._courier.write(peer, letter.key, header.transaction, label, outcome, expires)
        sent = reply.transfer("sent", reply.header.sent)
        note(attempt, [sent] if attempt.lease.epoch else [received, sent])
        self._courier.discard(letter)
        return reply

    def _busy(self, attempt: Attempt) -> bool:
        """Taking the run over now would keep a live job from recording what it does."""
        now, actor = self._clock.now(), self._engine.log.actor
        intents = attempt.fold.intents.values()
        return any(now < r.payload.deadline and not is_dead(r, actor) for r in intents)

    def _act(self, run: InternalRun, letter: Letter) -> Outcome:
        assert isinstance(letter.body, Order)
        attempt, order = run.attempt, letter.body
        part = Part(letter.header.transaction, letter.label.name, letter.label.instance, order)
        action, results = f"action {order.round}", attempt.fold.results
        if letter.label.asks == "request":
            if _CANCEL in results:
                return Outcome("cancelled", "The request came after its cancellation.")
            return _perform(run, action, self._actions.action(part), "applied")
        run.effect("cancel", lambda idempotency_key: True, idempotent=True)
        fold, deed = attempt.fold, self._actions.action(part)
        if all(first_id(action) not in table for table in (results, fold.intents, fold.declined())):
            return Outcome("cancelled", "Nothing had been done.")
        # This finds out how the action ended. One that was cut short is not carried on.
        done = _perform(run, action, replace(deed, perform=deed.abandon), "applied")
        if done.verdict != "applied":
            return Outcome("cancelled", done.detail)
        undo = self._actions.compensation(part, done.result)
        return _perform(run, f"undo {letter.label.round}", undo, "undone")


def send_reply(config: Config, network: Network, reply: str) -> None:
    """Needs no key and no store, so it can run in a job that does nothing else."""
    header = messages.peek(reply := reply.strip())
    if header.kind != "reply":
        raise InvalidInputError(f"That message is a {header.kind}, and not a reply.")
    peer = settings.load(config).orchestrated_by(header.receiver)
    if header.transport != "workflow_call":
        network.dispatch(header, peer.workflow, reply, header.transaction)


def wake_orchestrator(config: Config, network: Network, transport: Transport) -> None:
    """Asks it to look at this repository now, and not at its next round."""
    rules = settings.load(config)
    if not (hub := rules.orchestrator):
        raise InvalidInputError("This is no target: `sync:` names no `orchestrator`.")
    peer = rules.orchestrated_by((hub if isinstance(hub, str) else hub.repository).lower())
    route = Header("reply", rules.own, peer.repository, "", peer.transport or transport, 0, 0, "")
    network.dispatch(route, peer.workflow, "", rules.own)


def _step(letter: Letter) -> str:
    return first_id(
        f"{'action' if letter.label.asks == 'request' else 'undo'} {letter.label.round}"
    )


def _perform(run: Run, name: str, deed: Deed, success: Verdict) -> Outcome:
    def recorded(function: Callable[[str], Outcome | None]) -> Callable[..., Any]:
        return lambda idempotency_key: msgspec.to_builtins(function(idempotency_key))

    probe = recorded(deed.probe) if deed.probe else None
    value = run.effect(name, recorded(deed.perform), probe=probe, timeout=deed.timeout)
    try:
        return msgspec.convert(value, Outcome)
    except UNDECODABLE:
        return Outcome(success, "A person said that it was done.")
