"""An orchestrator and its targets in one process, with time, delivery and death under control.

    world = World(seed=1, targets=3)                       # octo/hub, and octo/t0 to octo/t2
    world.command(lambda hub: hub.start(world.plan(), "bump"))
    world.settle()                                         # delivers, and runs the schedule
    with world.open() as state: ...                        # the orchestrator's; or open("octo/t0")

The orchestrator, receiver, seals, runs and log are the product's. Only GitHub is simulated: the
dispatches, and repositories on which an action is a line in `world.history`. Every job opens its
store afresh, as on a new runner. `Faults` says how often things go wrong. `store=` gives each
repository's store, by default one in memory. Set `world.refuse` to {(name, "do" | "undo")}.

A pull request is in the history once it is merged: `world.review(world.pulls[0], "merged")`.
"""

import random
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from unittest.mock import patch

from stateward.config import Config, Notify
from stateward.engine import Engine
from stateward.errors import StateConflictError, StateServiceUnavailableError, StatewardError
from stateward.state import State
from stateward.stores.protocol import Guarantees, Page
from stateward.sync import (
    Commit,
    Orchestrator,
    Plan,
    PullRequest,
    Receiver,
    Target,
    WaitFor,
    keys,
    ledger,
    legs,
)
from stateward.sync.actions import Deed
from stateward.sync.messages import Outcome
from stateward.sync.watch import Sighting
from support.clock import FakeClock

HUB = "octo/hub"
TICK = 300


class Killed(BaseException):
    """Raised by everything that a dead job touches, so its clean-up code reaches nothing."""


@dataclass
class Faults:
    kill: float = 0
    """For each write to a store, dispatch or repository: once before it, and once after."""
    overlap: float = 0
    """At the same points: another job runs in the middle of this one."""
    drop: float = 0
    double: float = 0
    delay: float = 0
    """Past the next run of the schedule, and sometimes past the time-out."""
    move: float = 0
    """For each delivery: someone else pushes to a target."""
    review: float = 0
    """For each open pull request, at each delivery and tick: someone merges or closes it."""


@dataclass
class Pull:
    number: int
    repository: str
    entry: tuple
    state: str = "open"
    sha: str = ""


class MemoryStore:
    guarantees = Guarantees(local=True)

    def __init__(self):
        self.streams, self.floors = defaultdict(list), Counter()

    def save(self, stream, expected, data, note=None):
        if len(self.streams[stream]) != expected:
            raise StateConflictError(stream)
        self.streams[stream].append(data)

    def load(self, stream, after, limit):
        commits, floor = self.streams.get(stream, []), self.floors[stream]
        return Page(floor, len(commits), commits[max(after, floor) :][:limit])

    def list(self, prefix):
        live = (name for name, commits in self.streams.items() if len(commits) > self.floors[name])
        return sorted(name for name in live if name.startswith(prefix))

    def trim(self, stream, through):
        self.floors[stream] = max(self.floors[stream], through)

    def close(self):
        pass


class Job:
    """One process's view of the world: its store, its network and its repository."""

    def __init__(self, world, repository):
        self.world, self.repository, self.dead = world, repository, False
        self._store = world.stores[repository]
        self.guarantees = self._store.guarantees

    def _point(self):
        world = self.world
        world.points += 1
        if not self.dead and (world.points == world.kill_at or world.chance(world.faults.kill)):
            self.dead = True
            world.counts["kills"] += 1
        if self.dead:
            raise Killed
        if world.depth == 1 and world.queue and world.chance(world.faults.overlap):
            world.counts["overlaps"] += 1
            world.deliver()

    @contextmanager
    def _mortal(self):
        self._point()
        yield
        self._point()

    # A store.

    def save(self, *arguments):
        with self._mortal():
            self._store.save(*arguments)

    def __getattr__(self, name):
        if name in ("load", "list", "trim", "provided"):
            if self.dead:
                raise Killed
            return getattr(self._store, name)
        raise AttributeError(name)

    def close(self):
        pass

    # A network.

    def require(self):
        pass

    def head(self, repository, branch):
        return branch or "main", self.world.sha(repository)

    def look(self, watch):
        world, result = self.world, {}
        if watch.repository in world.unreachable:
            raise StateServiceUnavailableError("GitHub answered 502.")
        if watch.pull:
            pull = world.pulls[watch.pull - 1]
            assert pull.repository == watch.repository
            if pull.state != "merged":
                state = "waiting" if pull.state == "open" else "rejected"
                return Sighting(state, f"#{pull.number} is {pull.state}.")
            result = {"sha": pull.sha}
        if watch.release and watch.repository not in world.released:
            return Sighting("waiting", "There is no release.")
        return Sighting("done", "Seen.", result)

    def dispatch(self, header, workflow, wire, group):
        if header.receiver in self.world.unreachable:
            raise StateServiceUnavailableError("GitHub answered 502.")
        with self._mortal():
            self.world.post(header, wire)

    def put(self, repository, digest, parcel):
        with self._mortal():
            self.world.parcels[repository, digest] = parcel

    def get(self, repository, digest):
        return self.world.parcels.get((repository, digest))

    def drop(self, repository, digest):
        with self._mortal():
            self.world.parcels.pop((repository, digest), None)

    # Actions. Nothing here guards against a repeat: that is what is under test.

    def action(self, job):
        return self._deed(job, "do", "applied", "failed")

    def compensation(self, job, result):
        return self._deed(job, "undo", "undone", "undo_failed")

    def _deed(self, job, verb, success, failure):
        world, target = self.world, job.order.target
        entry = (job.transaction, job.name, verb)

        def perform(key):
            with self._mortal():
                if verb == "do" and (sha := world.sha(self.repository)) != target.sha:
                    return Outcome("moved", "It has moved.", {"sha": sha})
                if (job.name, verb) in world.refuse:
                    return Outcome(failure, f"{self.repository} refuses.")
                world.history.append(entry)
                world.orders[entry] = job.order
                world.heads[self.repository] += bool(target.commit)
                return done()

        def done():
            return Outcome(success, "Done.", {"sha": world.sha(self.repository), **world.output})

        def probe(key):
            return done() if entry in world.history else None

        def pull():
            return next((pull for pull in world.pulls if pull.entry == entry), None)

        def opened():
            return pull() and Outcome("applied", "Opened.", {"number": pull().number, "sha": "f"})

        def propose(key):
            with self._mortal():
                if (sha := world.sha(self.repository)) != target.sha:
                    return Outcome("moved", "It has moved.", {"sha": sha})
                if (job.name, verb) in world.refuse:
                    return Outcome(failure, f"{self.repository} refuses.")
                assert not pull(), "A pull request was opened twice."
                world.pulls.append(Pull(len(world.pulls) + 1, self.repository, entry))
                world.orders[entry] = job.order
                return opened()

        def take_back(key):
            with self._mortal():
                (first,) = (pull for pull in world.pulls if pull.entry == (*entry[:2], "do"))
                if first.state != "merged":
                    first.state = "closed"
                    return Outcome("undone", "Closed.")
                if not pull():
                    world.pulls.append(Pull(len(world.pulls) + 1, self.repository, entry))
                if pull().state == "merged":
                    return Outcome("undone", "Reverted.")
                return Outcome("undo_failed", "Merge the revert.", {"revert": pull().number})

        if target.pull_request and verb == "do":
            return Deed(propose, lambda key: opened())
        if target.pull_request:
            return Deed(take_back, lambda key: None)
        return Deed(perform, None if target.command else probe)


class World:
    def __init__(self, seed=0, targets=3, faults=None, clock=None, store=None, **settings):
        self.random, self.faults = random.Random(seed), faults or Faults()
        self.clock = clock or FakeClock()
        self.targets = [f"octo/t{number}" for number in range(targets)]
        self.stores = {name: (store or (lambda _: MemoryStore()))(name) for name in self.names}
        self.ring, self.settings, self.webhook = [keys.new()], settings, ""
        self.heads, self.counts = Counter(), Counter()
        self.queue, self.held, self.sent, self.errors = [], [], [], []
        self.history, self.orders, self.parcels, self.output = [], {}, {}, {}
        self.refuse, self.unreachable = set(), set()
        self.pulls, self.released = [], set()
        self.points, self.kill_at, self.depth = 0, None, 0

    @property
    def names(self):
        return [HUB, *self.targets]

    def chance(self, probability):
        return bool(probability) and self.random.random() < probability

    def sha(self, repository):
        return f"{self.heads[repository]:040x}"

    def plan(self, needs=None, commands=(), pulls=(), waits=None, **options):
        """By default t0 is a library, which the others need. `commands` have no probe."""
        targets = {}
        for number, repository in enumerate(self.targets):
            name = f"t{number}"
            action = {"commit": Commit("Bump", files={"version": "2"})}
            if name in commands:
                action = {"command": "deploy", "compensation": "roll-back"}
            elif name in pulls:
                action = {"pull_request": PullRequest("Bump", files={"version": "2"})}
            if waits and name in waits:
                action["wait_for"] = waits[name]
            before = ["t0"] * bool(number) if needs is None else needs.get(name, [])
            targets[name] = Target(repository, needs=before, **action)
        return Plan(targets, **{"timeout": "1h", **options})

    # People.

    def review(self, pull, state):
        pull.state = state
        self.counts[f"{state} {pull.entry[2]}"] += 1
        if state == "merged":
            self.history.append(pull.entry)
            self.heads[pull.repository] += 1
            pull.sha = self.sha(pull.repository)

    def _review_some(self):
        for pull in self.pulls:
            if pull.state == "open" and self.chance(self.faults.review):
                self.review(pull, "closed" if self.chance(0.2) else "merged")

    # Jobs.

    def config(self, repository):
        role = {"targets": ["octo/t*"]} if repository == HUB else {"orchestrator": HUB}
        sync = {"repository": repository, **role, **self.settings}
        return Config(sync=sync, notify=Notify(self.webhook))

    def open(self, repository=HUB, store=None):
        store = store or self.stores[repository]
        return State(Engine(store, config=self.config(repository), proposals="", clock=self.clock))

    def key(self, repository):
        if repository == HUB:
            return keys.spell(self.ring, keys.ORCHESTRATOR)
        return keys.spell(keys.for_target(self.ring, repository), keys.TARGET)

    def command(self, call, repository=HUB):
        """Runs `call` on an Orchestrator or a Receiver, in a job. Killed, it returns None."""
        job, key = Job(self, repository), self.key(repository)
        self.depth += 1
        try:
            with suppress(Killed), self.open(repository, job) as state:
                if repository == HUB:
                    return call(Orchestrator(state, key=key, _network=job))
                return call(Receiver(state, key=key, _network=job, _actions=job))
        finally:
            self.depth -= 1

    def status(self, id):
        with self.open() as state:
            return Orchestrator(state).status(id)

    # Messages.

    def post(self, header, wire):
        self.sent.append((header, wire))
        if self.chance(self.faults.drop):
            self.counts["drops"] += 1
            return
        copies = 1 + self.chance(self.faults.double)
        self.counts["doubles"] += copies - 1
        for _ in range(copies):
            if self.chance(self.faults.delay):
                self.counts["delays"] += 1
                due = self.clock.now() + TICK * self.random.choice([1, 2, 5, 15])
                self.held.append((due, header.receiver, wire))
            else:
                self.queue.append((header.receiver, wire))

    def deliver(self, index=None):
        """Starts the job for one waiting message, by default any one."""
        if self.chance(self.faults.move):
            self.heads[self.random.choice(self.targets)] += 1
        self._review_some()
        index = self.random.randrange(len(self.queue)) if index is None else index
        self.counts["reorderings"] += index > 0
        self.counts["deliveries"] += 1
        try:
            self.receive(*self.queue.pop(index))
        except StatewardError as error:
            self.errors.append(error)

    def receive(self, repository, wire):
        def answer(target):
            if reply := target.receive(wire):
                target.reply(reply)
            return reply

        return self.command(answer if repository != HUB else lambda h: h.receive(wire), repository)

    def drain(self):
        while self.queue:
            self.deliver()

    def tick(self):
        """Five minutes pass, and the schedule runs. Returns whether anything is still under way."""
        self.clock.sleep(TICK)
        self._review_some()
        now = self.clock.now()
        self.queue += [(to, wire) for due, to, wire in self.held if due <= now]
        self.held = [entry for entry in self.held if entry[0] > now]
        try:
            woken = self.command(Orchestrator.resume_all)
        except StatewardError as error:
            self.errors.append(error)
            return True
        return woken is None or any(t.status in ("applying", "compensating") for t in woken)

    def settle(self):
        """Until every transaction has ended or paused, and the last stray message has arrived."""
        for _ in range(500):
            self.drain()
            if not self.tick() and not self.queue and not self.held:
                return
        raise AssertionError("A transaction never came to rest.")

    def check(self, id, plan):
        """Compares what the orchestrator says with what the repositories saw."""
        transaction = self.status(id)
        deeds = [(name, verb) for owner, name, verb in self.history if owner == id]
        assert len(deeds) == len(set(deeds)), f"An action ran twice: {deeds}"
        place = {deed: at for at, deed in enumerate(deeds)}
        for name, target in plan.targets.items():
            if (name, "undo") in place:
                assert place[name, "do"] < place[name, "undo"]
            for need in target.needs if (name, "do") in place else ():
                assert place[need, "do"] < place[name, "do"], f"{name} came before {need}"
                if (need, "undo") in place:
                    assert place[name, "undo"] < place[need, "undo"], f"{need} was undone first"
        standing = {name for name, verb in deeds if verb == "do" and (name, "undo") not in place}
        if transaction.status == "compensated":
            assert all(pull.state != "open" for pull in self.pulls if pull.entry[0] == id)
        for pull in self.pulls:
            for (_, _, verb), order in self.orders.items():
                if pull.entry[::2] == (id, verb) == (id, "do") and pull.entry[1] in order.needs:
                    assert order.needs[pull.entry[1]]["sha"] == pull.sha
        if transaction.status == "applied":
            assert standing == set(plan.targets)
        elif transaction.status == "compensated":
            assert not standing
        else:
            assert transaction.status == "paused"
            assert transaction.reason and "stateward sync resume" in transaction.remedy
            clear = {t.name for t in transaction.targets if t.status in ("undone", "untouched")}
            assert not standing & clear
            if "Not undone" in transaction.reason:
                left = transaction.reason.partition("Not undone")[2]
                assert all(f"{name} (" in left for name in standing)
        return transaction


def simulate(seed):
    """One random transaction among faults. Returns its world and how it ended.

    Every third takes snapshots often, and the others never.
    """
    tail = 500 if seed % 3 else 8
    with patch.object(ledger, "_MOST_TAIL", tail), patch.object(legs, "_PAGE", 2):
        return _simulate(seed)


def _simulate(seed):
    dice = random.Random(seed)
    harsh = dice.choice([0.3, 1, 2])
    faults = Faults(*(harsh * rate for rate in (0.015, 0.03, 0.15, 0.15, 0.08, 0.03, 0.1)))
    world = World(seed, dice.randint(1, 5), faults)
    names = [f"t{number}" for number in range(len(world.targets))]
    pulls = [name for name in names if seed % 2 and dice.random() < 0.6]
    plan = world.plan(
        {name: [n for n in names[:at] if dice.random() < 0.4] for at, name in enumerate(names)},
        [name for name in names if dice.random() < 0.25],
        pulls,
        {name: WaitFor(timeout="90m") for name in pulls},
        on_moved=dice.choice(["replan", "replan", "pause", "compensate"]),
        on_failure=dice.choice(["compensate", "compensate", "compensate", "pause"]),
        parallel=dice.choice([1, 2, 20]),
    )
    world.refuse = {(n, verb) for n in names for verb in ("do", "undo") if dice.random() < 0.07}
    while not world.command(lambda hub: hub.start(plan, "x")):
        pass  # Whoever sees the job die runs it again.
    if dice.random() < 0.15:
        for _ in range(dice.randrange(8)):
            if world.queue:
                world.deliver()
        with suppress(StateConflictError):
            world.command(lambda hub: hub.compensate("x"))
    world.settle()
    if pulls and world.check("x", plan).status == "applied" and dice.random() < 0.6:
        world.command(lambda hub: hub.compensate("x"))
        world.settle()
    if world.check("x", plan).status == "paused" and dice.random() < 0.5:
        world.refuse = set()
        world.command(lambda hub: (hub.resume if dice.random() < 0.5 else hub.compensate)("x"))
        world.settle()
    return world, world.check("x", plan)
