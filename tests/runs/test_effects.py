from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pytest
from support.cli import cli, cli_json
from support.clock import FakeClock
from support.faulty import Faulty
from support.inside import engine_of

import stateward
from stateward import ApprovalNeededError, EffectNotDoneError, RunPausedError
from stateward.runs import holders


@contextmanager
def attempt(store=None, clock=None, **options):
    with stateward.open(store, clock=clock) as state, state.run("r", **options) as run:
        yield run


class Bank:
    def __init__(self, *failures):
        self.keys, self.failures = [], list(failures)

    def charge(self, amount, idempotency_key):
        failure = self.failures.pop(0) if self.failures else None
        if failure not in ("unsent", "declined"):
            self.keys.append(idempotency_key)
        if failure:
            raise {"declined": EffectNotDoneError, "killed": KeyboardInterrupt}.get(
                failure, OSError
            )
        return amount

    def find(self, idempotency_key):
        return "found" if idempotency_key in self.keys else None


def fail_once(bank, **options):
    with pytest.raises(OSError), attempt() as run:
        run.effect("charge", bank.charge, 5, **options)


@pytest.mark.parametrize(
    ("verdict", "result", "charges"),
    [(("--done", "--result", "[1]"), [1], 1), (("--not-done",), 5, 2)],
)
def test_an_effect_in_doubt_pauses_until_someone_says(verdict, result, charges):
    bank = Bank("lost")
    fail_once(bank)
    for _ in range(2):
        with (
            pytest.raises(RunPausedError, match="stateward resolve r --step") as pause,
            attempt() as run,
        ):
            run.effect("charge", bank.charge, 5)
    assert (pause.value.reason, len(bank.keys)) == ("in_doubt", 1)
    cli("resolve", "r", *verdict, "--by", "the-operator")
    cli("resolve", "r", "--done", status=3)
    with attempt() as run:
        assert run.effect("charge", bank.charge, 5) == result
    assert (len(bank.keys), len(set(bank.keys))) == (charges, 1)
    with stateward.open() as state:
        history = engine_of(state).runs.read("r").stream.history()
        assert any(b"the-operator" in line for commit in history for line in commit.lines)


@pytest.mark.parametrize(("failure", "result"), [("lost", "found"), ("unsent", 5)])
def test_a_probe_settles_it(failure, result):
    bank = Bank(failure)
    fail_once(bank)
    with attempt() as run:
        assert run.effect("charge", bank.charge, 5, probe=bank.find) == result
    assert len(bank.keys) == 1


def test_a_probe_that_fails_settles_nothing():
    bank = Bank("unsent")
    fail_once(bank)
    with pytest.raises(RunPausedError, match="probe failed"), attempt() as run:
        run.effect("charge", bank.charge, 5, probe=lambda amount, idempotency_key: 1 / 0)
    assert bank.keys == []


def test_an_idempotent_effect_is_retried_with_the_same_key_and_others_get_their_own():
    bank = Bank("lost")
    fail_once(bank, idempotent=True)
    with attempt() as run:
        run.effect("charge", bank.charge, 5, idempotent=True)
        run.effect("charge", bank.charge, 5)
    with attempt("sqlite:///other.db") as run:
        run.effect("charge", bank.charge, 5)
    assert bank.keys[0] == bank.keys[1] and len(set(bank.keys)) == 3


def test_not_done_does_not_count_while_the_holder_may_still_act(monkeypatch):
    bank, clock = Bank(), FakeClock()

    def stalled(amount, idempotency_key):
        monkeypatch.setattr(holders, "machine", lambda: "another")
        with pytest.raises(RunPausedError, match="may be at work"), attempt(clock=clock) as second:
            second.effect("charge", bank.charge, 5, probe=bank.find)
        assert bank.keys == []
        clock.sleep(880)
        with attempt(clock=clock) as third:
            third.effect("charge", bank.charge, 5, probe=bank.find)
        assert clock.elapsed >= 900

    with pytest.raises(stateward.RunFencedError), attempt(clock=clock) as first:
        first.effect("charge", stalled, 5)
    assert len(bank.keys) == 1


def test_a_loop_that_catches_the_error_does_not_repeat_it_and_cannot_finish():
    bank, errors = Bank("lost"), []
    with pytest.raises(RunPausedError, match="in doubt"), attempt() as run:
        for _ in range(3):
            try:
                run.effect("charge", bank.charge, 5)
            except Exception as error:
                errors.append(type(error))
    assert (errors, len(bank.keys)) == ([OSError, RunPausedError, RunPausedError], 1)


def test_a_declined_effect_is_tried_again_unless_the_run_went_another_way():
    bank = Bank("declined", "declined")
    with pytest.raises(EffectNotDoneError), attempt() as run:
        run.effect("charge", bank.charge, 5)
    for _ in range(2):
        with attempt() as run:
            with pytest.raises(EffectNotDoneError):
                run.effect("charge", bank.charge, 5)
            run.effect("charge", bank.charge, 4)
    assert len(bank.keys) == 1


def test_a_wrong_signature_leaves_nothing_in_doubt():
    bank = Bank()
    with attempt() as run:
        for function, probe in ((lambda amount: 1, None), (bank.charge, lambda a, b, c: 1)):
            with pytest.raises(stateward.InvalidInputError, match="idempotency_key"):
                run.effect("charge", function, 5, probe=probe)
    assert (bank.keys, cli_json("runs")[0]["status"]) == ([], "finished")


def test_an_effect_whose_facts_are_refused_is_still_recorded_as_done():
    def charge(idempotency_key):
        run.memory.put("k", 1, source="s", if_generation=0)
        cli("state", "save", "k", "--source", "other", input="2")
        return "charged"

    with pytest.raises(stateward.StateConflictError), attempt() as run:
        run.effect("charge", charge)
    with attempt() as run:
        assert run.effect("charge", charge) == "charged"


def test_a_store_that_can_hide_an_intent_needs_a_probe_and_asks_it_first():
    bank = Bank()
    for path in ("first.db", "re-run.db"):
        with attempt(Faulty(path, arbitrates=False)) as run:
            with pytest.raises(stateward.StateAccessDeniedError, match="needs a probe"):
                run.effect("blind", bank.charge, 5)
            run.effect("charge", bank.charge, 5, probe=bank.find)
    assert len(bank.keys) == 1


def test_an_effect_then_an_approval_in_a_loop_of_three_makes_three_effects():
    bank = Bank()

    def work():
        with attempt() as run:
            for number in range(3):
                run.effect("charge", bank.charge, number)
                run.approval("go on", number)

    for _ in range(3):
        with pytest.raises(ApprovalNeededError):
            work()
        cli("approve", "r")
    work()
    assert len(bank.keys) == 3


def ask(action="v1", clock=None):
    with attempt(clock=clock) as run:
        return run.approval("deploy", action, expires="1h")


def test_a_second_answer_is_told_so():
    with pytest.raises(ApprovalNeededError):
        ask()
    cli("approve", "r", "--by", "first")
    assert "already approved by 'first'" in cli("approve", "r", "--reject", status=4).stderr
    assert ask() == "first"


def test_a_rejection_raises():
    with pytest.raises(ApprovalNeededError):
        ask()
    cli("approve", "r", "--reject", "--comment", "not on a Friday")
    with pytest.raises(stateward.ApprovalRejectedError, match="Friday"):
        ask()


def test_an_approval_covers_its_exact_action_until_it_expires():
    clock = FakeClock(4_000_000_000)
    with pytest.raises(ApprovalNeededError) as first:
        ask("v1", clock)
    with pytest.raises(ApprovalNeededError):
        ask("v2", clock)
    cli("approve", "r", "--id", first.value.approval_id, status=3)
    cli("approve", "r")
    clock.sleep(3600)
    with pytest.raises(ApprovalNeededError):
        ask("v2", clock)
    cli("approve", "r")
    assert ask("v2", clock)
    clock.sleep(10**6)
    assert ask("v2", clock)
    cli("resolve", "r", "--reopen")
    with pytest.raises(ApprovalNeededError):
        ask("v3", clock)


def test_a_secret_in_an_error_is_not_stored(monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", "s3cr3t-t0ken")

    def charge(idempotency_key):
        raise OSError("401 for s3cr3t-t0ken at https://user:hunter2@bank.example/")

    with pytest.raises(OSError), attempt() as run:
        run.effect("charge", charge)
    assert (
        cli_json("runs")[0]["message"]
        == "'charge#1' failed with OSError: 401 for *** at https://***@bank.example/"
    )
    assert b"s3cr3t" not in Path(".stateward/state.db").read_bytes()


@dataclass
class Paid:
    total: Decimal


def test_a_result_given_by_hand_becomes_the_declared_type(state):
    def pay(idempotency_key) -> Paid:
        raise ConnectionError

    with pytest.raises(ConnectionError), state.run("r") as run:
        run.effect("pay", pay)
    cli("resolve", "r", "--done", "--result", '{"sum": 1}')
    with pytest.raises(RunPausedError, match="`total`"), state.run("r") as run:
        run.effect("pay", pay)
    cli("resolve", "r", "--step", "pay", "--correct", "--done", "--result", '{"total": "2.50"}')
    with state.run("r") as run:
        assert run.effect("pay", pay) == Paid(Decimal("2.50"))
