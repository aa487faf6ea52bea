"""The CPU time of storing, reading and digesting values, beside the standard library's JSON."""

import json
import time
import timeit

import pydantic
from common import slices

from stateward.log.records import Result
from stateward.runs.results import decode_result, encode_result
from stateward.values import fingerprint
from stateward.values.references import Secrets


class Turn(pydantic.BaseModel):
    role: str
    text: str


VALUES = {
    "a small dict": {"id": 7, "status": "shipped"},
    "1,000 rows": [{"id": n, "name": f"row {n}", "tags": ["a", "b"]} for n in range(1000)],
    "200 KB of text": slices(100),
    "100 models": [Turn(role="user", text=text) for text in slices(100)],
}


def microseconds(work):
    timer = timeit.Timer(work, timer=time.process_time)
    number, _ = timer.autorange()
    return min(timer.repeat(2, number)) / number * 1e6


def measure(value):
    def function():
        return value

    plain, sealed = Secrets(), Secrets(keeps_others=True)
    raw, typed = encode_result(value, function, None, plain)
    result = Result("", raw, 0, typed=typed)
    return [
        microseconds(lambda: json.dumps(value, default=vars)),
        microseconds(lambda: encode_result(value, function, None, plain)),
        microseconds(lambda: encode_result(value, function, None, sealed)),
        microseconds(lambda: decode_result(result, function, None, plain)),
        microseconds(lambda: fingerprint(value)),
    ]


if __name__ == "__main__":
    print("| Microseconds | json.dumps | Store | Store, with a key | Read | Digest |")
    print("|---|---|---|---|---|---|")
    for name, value in VALUES.items():
        print(f"| {name} |", " | ".join(f"{figure:,.0f}" for figure in measure(value)), "|")
