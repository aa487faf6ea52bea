"""Random histories, beside a model that is too small to be wrong."""

import os
import tempfile

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from support.clock import FakeClock
from support.faulty import Faulty
from support.inside import engine_of

import stateward
from stateward.log.compaction import compact
from stateward.memory.index import Index

keys, sources = st.sampled_from("abcd"), st.sampled_from("stuvw")
clients = st.integers(0, 1)


class Memory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.store = Faulty(os.path.join(tempfile.mkdtemp(dir="."), "state.db"), local=True)
        self.clock = FakeClock()
        self.states = [stateward.open(self.store, clock=self.clock) for _ in range(2)]
        self.current, self.versions, self.revoked, self.gone = {}, {}, set(), set()

    def teardown(self):
        self.states[0].verify()
        self.store.close()

    def stands(self, pin):
        source, expires, parents = self.versions[pin]
        alive = source not in self.revoked and pin not in self.gone and self.clock.now() < expires
        return alive and all(map(self.stands, parents))

    @rule(
        client=clients,
        key=keys,
        source=sources,
        ttl=st.sampled_from([10, 10**6]),
        parents=st.sets(keys, max_size=2),
    )
    def put(self, client, key, source, ttl, parents):
        parents = sorted(parents & self.current.keys())
        pins = [self.current[parent] for parent in parents]
        pin = (key, 1 + sum(known == key for known, _ in self.versions))
        allowed = source not in self.revoked and all(map(self.stands, pins))
        try:
            self.states[client].memory.put(
                key, list(pin), source=source, ttl=ttl, derived_from=parents
            )
        except stateward.StateRefusedError:
            assert not allowed
        else:
            assert allowed
            self.current[key], self.versions[pin] = pin, (source, self.clock.now() + ttl, pins)

    @rule(client=clients, source=st.sampled_from("st"))
    def revoke(self, client, source):
        self.states[client].memory.revoke_source(source)
        self.revoked.add(source)

    @rule(client=clients, key=keys, erase=st.booleans())
    def remove(self, client, key, erase):
        if self.current.pop(key, None):
            state = self.states[client]
            state.erase(key) if erase else state.memory.delete(key)
            self.gone |= {pin for pin in self.versions if erase and pin[0] == key}

    @rule(seconds=st.sampled_from([-8, 4, 8]))
    def skew(self, seconds):
        self.clock.skew += seconds

    @rule(client=clients)
    def gc(self, client):
        self.states[client].gc()
        self.gone |= {pin for pin, (_, end, _) in self.versions.items() if end <= self.clock.now()}

    @rule(client=clients)
    def snapshot(self, client):
        compact(engine_of(self.states[client]).log, "main", Index, rewrite=False)

    @rule(client=clients)
    def restart(self, client):
        self.states[client] = stateward.open(self.store, clock=self.clock)

    @rule(client=clients, key=keys)
    def history(self, client, key):
        given = [v.value for v in self.states[client].memory.history(key) if v.value]
        assert given == [list(p) for p in self.versions if p[0] == key and self.stands(p)]

    @invariant()
    def exactly_what_stands_is_released(self):
        memory = self.states[0].memory
        standing = {key: list(pin) for key, pin in self.current.items() if self.stands(pin)}
        for key in "abcd":
            try:
                assert memory.release_state_for_use(key).value == standing[key]
            except stateward.StateNotFoundError:
                assert key not in self.current
            except stateward.StateRefusedError:
                assert key in self.current.keys() - standing.keys()
        assert {state.key: state.value for state in memory.list_states()} == standing


TestMemory = Memory.TestCase
TestMemory.settings = settings(max_examples=40, stateful_step_count=40)
