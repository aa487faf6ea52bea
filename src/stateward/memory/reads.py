"""One key's release: how fresh the answer must be, and what an outage may fall back on."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from msgspec import UNSET

from stateward._observe import telemetry
from stateward._util.clock import as_datetime, seconds
from stateward.errors import (
    StateAccessDeniedError,
    StateConsistencyError,
    StateRefusedError,
    StateServiceUnavailableError,
    StatewardError,
)
from stateward.log.records import Fact, Withdrawal
from stateward.memory.changes import Changes
from stateward.memory.gate import BlockedError, Gate, HeldError, event
from stateward.memory.index import Version
from stateward.memory.lineage import Standing
from stateward.memory.own_work import files_of
from stateward.memory.policy import Rule
from stateward.memory.scope import Scope, scope_of
from stateward.memory.session import seen_through, sessions_of
from stateward.memory.types import AgentContext, GovernedState, ReadPolicy, StateMetadata
from stateward.memory.writes import Batch
from stateward.values import dumps, loads


class Read:
    """`for_use` makes the read strong, unless the caller or the key's rule says otherwise."""

    def __init__(
        self, gate: Gate, key: str, policy: ReadPolicy | None, context: AgentContext, for_use: bool
    ) -> None:
        self._gate = gate
        self._key = key
        self._policy = policy
        self._context = context
        self._for_use = for_use
        self._scope = scope_of(gate)
        self._deadline: float | None = None
        if policy and policy.timeout_ms is not None:
            self._deadline = gate.log.clock.monotonic() + policy.timeout_ms / 1000
        self._outage: StateServiceUnavailableError | None = None
        self._marks: tuple[int, int] | None = None

    def release(self) -> GovernedState | None:
        with telemetry.span("gate"):
            scope = self._scope
            if scope and scope.batch and self._key in scope.batch.latest:
                scope.reading().note_own_read(self._key)
                return self._own_write(scope, scope.batch)
            version, rule = self._look_up()
            # Telling whether a run is on this store may ask the store, past the read's deadline.
            if scope or version or not self._outage:
                seen_through(self._gate).note(self._key, version.generation if version else 0)
            return self.decide(version, rule, current=True)

    def release_past(self, version: Version | None) -> GovernedState | None:
        """Today's rule for the key guards its past too."""
        newest, rule = self._current()
        rule.admit("read", self._key, version.fact if version else None, self._context)
        current = bool(version and newest and version.generation == newest.generation)
        return self.decide(version, self._gate.rule_for(self._key, version), current=current)

    def decide(self, version: Version | None, rule: Rule, *, current: bool) -> GovernedState | None:
        try:
            return self._decide(version, rule, current)
        except (StateRefusedError, StateConsistencyError) as error:
            self._record_refusal(rule, error)
            raise

    def _look_up(self) -> tuple[Version | None, Rule]:
        """The rule depends on the fact's tags, so the index is read first where that may do."""
        gate, policy = self._gate, self._policy
        eventual = policy.consistency == "eventual" if policy else not self._for_use
        rules = gate.policy.rules
        if (eventual or rules) and gate.freshness.age() <= seconds(gate.policy.max_staleness):
            gate.main.check()
            version, rule = self._current()
            if not policy and rule.consistency == "eventual":
                eventual = True
            if eventual and version and not self._needs_strong(version, rule):
                return version, rule
        try:
            gate.freshness.catch_up(self._deadline)
        except StateServiceUnavailableError as error:
            self._outage = error
            if gate.main.is_behind():  # What the index lacks may be a revocation.
                return None, self._current()[1]
        return self._current()

    def _current(self) -> tuple[Version | None, Rule]:
        with self._gate.main.lock:
            version, self._marks, is_governed = self._gate.index.glance(self._key)
        return version, self._gate.rule_for(self._key, version, is_governed)

    def _needs_strong(self, version: Version, rule: Rule) -> bool:
        if rule.tier == "critical" or rule.consistency == "strong":
            return True
        window = seconds(rule.strong_window) if rule.strong_window else 0
        return bool(window) and self._gate.log.clock.now() < version.time + window

    def _decide(self, version: Version | None, rule: Rule, current: bool) -> GovernedState | None:
        gate, key = self._gate, self._key
        gate.count(key, rule, self._context)
        if version is None:
            rule.admit("read", key, None, self._context)
            if not self._outage:
                return None
            if rule.default is UNSET:
                raise self._outage
            metadata = StateMetadata("policy:default", is_stale=True)
            return GovernedState(key, loads(dumps(rule.default)), metadata)
        standing = gate.admit(version, rule, self._context, self._marks)
        assert version.fact
        if self._scope and self._scope.batch:
            self._scope.batch.require_kept(key, version.generation)
        if current:
            gate.require_undisputed(version.fact)
        doubt = self._doubt(version.fact, standing)
        if doubt and not self._may_be_stale(rule):
            raise doubt
        hand_over(gate, [(version, rule, standing)], self._context, self._deadline)
        return governed(version.fact, version.time, stale=bool(doubt))

    def _doubt(self, fact: Fact, standing: Standing) -> StatewardError | None:
        if standing.checks or standing.superseded:
            own = self._scope.own if self._scope else None
            try:
                Changes(self._gate, own, self._deadline).require_none(fact, standing, self._context)
            except StateConsistencyError as error:
                return self._outage or error
        return self._outage

    def _may_be_stale(self, rule: Rule) -> bool:
        if rule.tier != "important":
            return rule.tier == "degradable"
        policy = self._policy
        return bool(policy and (policy.allow_stale or policy.failure_mode == "fail_open"))

    def _own_write(self, scope: Scope, batch: Batch) -> GovernedState | None:
        gate, key, fact = self._gate, self._key, batch.staged(self._key)
        if fact is None or isinstance(fact, Withdrawal):
            return None
        gate.policy.rule_for(key, fact.tags).admit("read", key, fact, self._context)
        gate.freshness.catch_up(self._deadline)
        with gate.main.lock:
            for change, *_ in batch.writes:
                if isinstance(change, Fact):
                    batch.require_standing(change, self._context)
            behind = [(each, gate.lineage.of_fact(each)) for each in batch.behind(key)]
        if any(standing.checks for _, standing in behind):
            scope.note_edits()
        changes = Changes(gate, scope.own, self._deadline, batch.overwrites)
        for each, standing in behind:
            changes.require_none(each, standing, self._context)
        if fact.expires_at is not None:
            Standing(fact.expires_at, "it").require(f"{key!r} is withheld", gate.log.clock.now())
        if fact.contests:
            raise HeldError(f"{key!r} is withheld: another source disagrees with this write.")
        scope.released((key, -batch.latest[key]), ())
        return governed(fact, gate.log.clock.now())

    def _record_refusal(self, rule: Rule, error: StatewardError) -> None:
        if isinstance(error, BlockedError):
            return
        denied = rule.tier == "critical" or isinstance(error, StateAccessDeniedError)
        if denied and not self._outage:
            audit_refusal(self._gate, self._key, self._context, error, self._deadline)
        elif self._scope:
            self._scope.refused(self._key, error)


def hand_over(
    gate: Gate,
    admitted: Sequence[tuple[Version, Rule, Standing]],
    context: AgentContext,
    deadline: float | None = None,
) -> None:
    """The last thing before values leave. A critical fact goes only once that is on record."""
    scope = scope_of(gate)
    run = scope.run_id if scope else ""
    if events := [
        event("released", version.key, context, run, generation=version.generation)
        for version, rule, _ in admitted
        if rule.tier == "critical"
    ]:
        gate.audit(events, deadline)
    if scope:
        for version, _, standing in admitted:
            scope.released((version.key, version.generation), files_of(standing.checks))
    for session in sessions_of(gate):
        for version, _, standing in admitted:
            session.released((version.key, version.generation), files_of(standing.checks))


def audit_refusal(
    gate: Gate,
    key: str,
    context: AgentContext,
    error: StatewardError,
    deadline: float | None = None,
) -> None:
    """The refusal stands whether or not it can be recorded."""
    scope = scope_of(gate)
    record = event("refused", key, context, scope.run_id if scope else "", reason=str(error))
    with suppress(StatewardError):
        gate.audit([record], deadline)


def governed(fact: Fact, time: float, *, stale: bool = False) -> GovernedState:
    metadata = StateMetadata(
        fact.source,
        fact.generation,
        as_datetime(time),
        expiry(fact),
        list(fact.tags),
        fact.signature or None,
        stale,
        [str(citation) for citation in fact.cites],
    )
    return GovernedState(fact.key, loads(fact.value), metadata)


def expiry(fact: Fact) -> datetime | None:
    return None if fact.expires_at is None else as_datetime(fact.expires_at)
