"""A transaction across repositories, whose orchestrator shares the store with all the others."""

from contextlib import suppress

from support import sync_world

from simulation.store import Connection, Store
from stateward import RunFencedError, StateUnavailableError


def run(world, process):
    """The sync world kills jobs and loses messages, on top of the store's faults."""
    dice = world.dice

    def store(name):
        return Connection(world.store, process) if name == sync_world.HUB else Store()

    faults = sync_world.Faults(kill=0.015, overlap=0.03, drop=0.1, double=0.15, delay=0.05)
    sync = sync_world.World(world.seed, dice.randint(1, 3), faults, process, store)
    plan = sync.plan()
    sync.refuse = {(name, "do") for name in plan.targets if dice.random() < 0.2}

    def until_answered(call):
        while True:
            with suppress(StateUnavailableError, RunFencedError):
                if answer := call():
                    return answer
            process.sleep(5)

    until_answered(lambda: sync.command(lambda hub: hub.start(plan, "x")))
    sync.settle()
    world.counts[f"sagas {until_answered(lambda: sync.check('x', plan)).status}"] += 1
    for error in sync.errors:
        world.model.require("damaged" not in str(error), f"A saga took a race for damage: {error}")
