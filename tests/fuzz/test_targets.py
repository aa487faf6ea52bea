import random

import pytest

from fuzz.mutations import mutate
from fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_refuses_only_with_our_own_errors(name, monkeypatch):
    monkeypatch.setattr("os.urandom", random.Random(0).randbytes)
    target, make_samples = TARGETS[name]
    samples, dice = make_samples(), random.Random(name)
    for data in [*samples, *(mutate(dice.choice(samples), dice) for _ in range(300))]:
        try:
            target(data)
        except Exception as error:
            error.add_note(f"The input: {data!r}")
            raise
