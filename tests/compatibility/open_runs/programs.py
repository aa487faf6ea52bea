"""The programs whose unfinished runs are stored in format-1/open-runs. They must not change.

Each was stopped during its first attempt, while a file named `trouble` made some calls fail.
`world.log` stands for the outside world: a line for each piece of work that succeeded, and a
`key` line for each idempotency key that an effect was given.
"""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import stateward
from stateward.agent import tool


def did(what):
    with open("world.log", "a") as log:
        print(what, file=log)
    return what


def troubled():
    return Path("trouble").exists()


def fail_once(what, error=OSError):
    """The first try fails for as long as there is trouble."""
    if troubled() and not (mark := Path(f"failed {what}")).exists():
        mark.touch()
        raise error(f"{what} failed")


def die():
    if Path("die").exists():
        os.kill(os.getpid(), signal.SIGKILL)


def work(what):
    fail_once(what)
    return did(what)


def act(what, idempotency_key):
    did(f"key {what} {idempotency_key}")
    return did(what)


def act_or_decline(what, idempotency_key):
    fail_once(what, stateward.EffectNotDoneError)
    return act(what, idempotency_key)


def act_then_die(what, idempotency_key):
    act(what, idempotency_key)
    die()
    return what


def die_then_act(what, idempotency_key):
    did(f"key {what} {idempotency_key}")
    die()
    return did(what)


def report(run, *results):
    run.step("report", did, f"report {', '.join(map(str, results))}")


def retried_step(run):
    try:
        quote = run.step("quote", work, "quote")
    except OSError:
        quote = run.step("quote", work, "quote")
    charge = run.effect("charge", act, "charge")
    die()
    report(run, quote, charge, run.step("quote", did, "second quote"))


def retried_effect(run):
    try:
        charge = run.effect("charge", act_or_decline, "charge")
    except stateward.EffectNotDoneError:
        charge = run.effect("charge", act_or_decline, "charge")
    die()
    report(run, charge)


def fallback(run):
    try:
        run.step("reserve", work, "reserve")
    except OSError:
        outcome = run.effect("refund", act, "refund")
    else:
        outcome = run.effect("ship", act, "ship")
    die()
    report(run, outcome)


def declined(run):
    try:
        outcome = run.effect("charge", act_or_decline, "charge")
    except stateward.EffectNotDoneError:
        outcome = run.effect("invoice", act, "invoice")
    die()
    report(run, outcome)


def two_passes(run, handle):
    """Items b and c fail, and the checkpoints say so. Only b has had its second try."""
    saved = run.restore() or {"todo": ["a", "b", "c", "d"], "done": [], "later": []}
    while saved["todo"]:
        item = saved["todo"].pop(0)
        try:
            saved["done"].append(handle(item))
        except OSError:
            saved["later"].append(item)
        run.checkpoint(saved)
    for item in saved["later"]:
        saved["done"].append(handle(item))
        die()
    report(run, *saved["done"])


def fetch(item):
    return (work if item in "bc" else did)(f"fetch {item}")


def checkpoint_arguments(run):
    two_passes(run, lambda item: run.step("fetch", fetch, item))


def checkpoint_lambda(run):
    two_passes(run, lambda item: run.step("fetch", lambda: fetch(item)))


def checkpoint_inner_effect(run):
    def pay_and_fetch(item):
        run.effect("pay", act, f"pay {item}")
        return fetch(item)

    two_passes(run, lambda item: run.step("order", pay_and_fetch, item))


def charging(run, charge, **options):
    quote = run.step("quote", did, "quote")
    run.effect("charge", charge, "charge", **options)
    report(run, quote)


def doubt_done(run):
    charging(run, act_then_die)


def doubt_not_done(run):
    charging(run, die_then_act)


def charged(what, idempotency_key):
    lines = Path("world.log").read_text().splitlines()
    return what in lines and f"key {what} {idempotency_key}" in lines


def probe_done(run):
    charging(run, act_then_die, probe=charged)


def probe_not_done(run):
    charging(run, die_then_act, probe=charged)


def unfinished_step(run):
    def order(item):
        paid = run.effect("pay", act, f"pay {item}")
        die()
        return [paid, run.effect("ship", act, f"ship {item}")]

    report(run, *run.step("order", order, "lamp"))


def approval(run):
    build = run.effect("upload", act, "upload")
    by = run.approval("deploy", {"build": build}, expires="300000d")
    report(run, bool(by), run.effect("deploy", act, "deploy"))


@dataclass
class Release:
    version: str


def release(arguments: Release, idempotency_key):
    return act(f"release {arguments.version}", idempotency_key)


RELEASE = stateward.EffectKind("release", Release, release)


def proposals(run):
    def choose():
        did("choose")
        return run.memory.put("next", run.memory.get_state("version").value + 1, source="s").value

    stateward.open().register_kind(RELEASE)
    try:
        run.step("test", work, "test")
    except OSError:
        run.step("test", work, "test")
    version = run.step("choose", choose)
    run.checkpoint({"version": version})
    report(run, run.propose("publish", "release", {"version": str(version)}).result)


@tool
def look_up(name: str) -> str:
    """Looks something up."""
    return work(f"look up {name}")


@tool(kind="release")
def publish(version: str) -> dict:
    """Publishes a release."""
    return {"version": version}


@tool
def check() -> str:
    """Reads the notes back."""
    die()
    return did(f"check {Path('notes.txt').read_text()}")


def main(run):
    globals()[run.id](run)
