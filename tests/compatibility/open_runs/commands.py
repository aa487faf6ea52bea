"""The command lines that began the stored runs, and that continue them."""

import shutil
from pathlib import Path

from support.models import call

FIXTURES = Path(__file__).parents[1] / "format-1" / "open-runs"

_KEY = "$STATEWARD_IDEMPOTENCY_KEY"
_SHELL = [
    ("build", ["--path", "out"], "mkdir out; echo 1.2 > out/version; echo built"),
    ("upload", ["--effect"], f"echo key upload {_KEY} >> world.log; echo uploaded"),
    ("announce", ["--effect"], f"echo key announce {_KEY} >> world.log; test ! -e trouble"),
    ("tidy", ["--finish"], "cat out/version"),
]
SHELL_STEPS = [
    ["step", name, "--run", "shell", *flags, "--", "sh", "-c", f"echo {name} >> world.log; {text}"]
    for name, flags, text in _SHELL
]

REPLIES = [
    call("look_up", name="version"),
    call("look_up", name="version"),
    [call("remember", key="next", value="2"), call("write_file", path="notes.txt", content="two")],
    call("publish", version="2"),
    call("check"),
    "Published.",
]
SYNC_KEY = bytes(range(32))


def lay_out():
    """In the working folder, so that no stored command names a place on the writer's machine."""
    for name in ("programs.py", "task.yml"):
        shutil.copy(Path(__file__).with_name(name), name)


def python(name):
    return ["run", "programs.py", "--run", name]


def agent(server):
    return ["agent", "run", "task.yml", "--run", "agent", *server.options()]
