"""What `mypy --strict` sees of a user's program."""

import re
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import assert_type
import stateward
from stateward import Retry, Run

def text(number: int, base: int = 10) -> str: return ""
async def later(number: int) -> str: return ""
def charge(number: int, idempotency_key: str) -> bytes: return b""
@stateward.step
def plain(url: str) -> int: return 1
@stateward.step(retries=2)
def retried(url: str) -> int: return 1
@stateward.effect
def send(to: str, times: int, idempotency_key: str) -> bool: return True

async def main(run: Run) -> None:
    assert_type(run.step("a", text, 1, base=2), str)
    assert_type(run.step("a", text, 1, retries=Retry(2, on=OSError)), str)
    assert_type(run.step("a", text, 1, base=2, timeout="5s"), str)
    assert_type(run.step("a", text, number=1, retries=2), str)
    assert_type(await run.step("a", later, 1), str)
    assert_type(run.effect("a", charge, 1, idempotent=True), bytes)
    assert_type(run.step("a", retries=2)(text)(1), str)
    assert_type(run.map("a", text, [1], limit=2), list[str])
    assert_type(await run.map("a", later, [1]), list[str])
    assert_type(plain("u") + retried(url="u"), int)
    assert_type(send("x", 1) and send("x", times=1), bool)
    assert_type(stateward.current_run(), Run)
    run.step("a", text, "1")  # wrong
    run.step("a", text)  # wrong
    run.step("a", text, 1, bse=2)  # wrong
    run.step("a", text, "1", retries=2)  # wrong
    run.step("a", text, 1, "2", retries=2)  # wrong
    run.effect("a", charge, "1")  # wrong
    run.map("a", text, ["1"])  # wrong
    plain(1)  # wrong
    retried(1)  # wrong
    send("x", "1")  # wrong
"""


def test_a_step_has_its_functions_type_and_a_wrong_argument_is_an_error():
    Path("user.py").write_text(PROGRAM)
    # Other packages add nothing to these types, and would take a minute to read.
    Path("mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-stateward,stateward.errors,stateward.runs.*]\n"
        "follow_imports = silent\n"
    )
    command = [sys.executable, "-m", "mypy", "--strict", "user.py"]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    wrong = {n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"user.py:(\d+): error", said))) == wrong, said
