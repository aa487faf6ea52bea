"""Each command's CPU time and peak memory on a store of a usual size, and on one ten times that.

A command whose job is constant should have ratios near 1, and one whose job is linear at most 10.
Every command is a real process, so both figures include Python's start-up, which the first line
gives. Arguments choose among the kinds of store, and can set a size: `steps=5000`. It needs Linux.
"""

import base64
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# Run as a process, never imported: a child's peak memory starts at that of its parent.
WORKLOADS = str(Path(__file__).absolute().with_name("workloads.py"))
CONSTANT, LINEAR = "constant", "linear"
PAUSED = 75
OLD, NEW = (base64.b64encode(os.urandom(32)).decode() for _ in range(2))
SETTINGS = {
    "": {},
    "resumed": {},
    "cold": {},
    "read-only": {"STATEWARD_PROPOSALS": "proposals.jsonl"},
    "old key": {"STATE_ENCRYPTION_KEY": OLD},
    "both keys": {"STATE_ENCRYPTION_KEY": NEW, "STATE_ENCRYPTION_OLD_KEYS": OLD},
    "new key": {"STATE_ENCRYPTION_KEY": NEW},
}

# The commands of a store run in order, each on what the one before has left.
STORES = {
    "facts": (
        2000,
        [
            (CONSTANT, "state load order:7"),
            (CONSTANT, "state save order:new --source till"),
            (CONSTANT, "state explain order:7"),
            (CONSTANT, "state history order:7"),
            (CONSTANT, "state list order:new"),
            (CONSTANT, "state delete order:9"),
            (CONSTANT, "policy check order:7"),
            (CONSTANT, "doctor"),
            (LINEAR, "state list"),
            (LINEAR, "source show shop"),
            (LINEAR, "cold: state load order:7"),
            (CONSTANT, "read-only: state load order:7"),
            (CONSTANT, "source revoke shop"),
            (LINEAR, "state erase order:4"),
            (LINEAR, "old key: key seal"),
            (CONSTANT, "both keys: key rotate"),
            (CONSTANT, "new key: state load order:new"),
        ],
    ),
    "versions": (
        500,
        [
            (CONSTANT, "state load counter"),
            (CONSTANT, "state save counter --source shop"),
            (CONSTANT, "state explain counter"),
            (CONSTANT, "state diff counter"),
            (CONSTANT, "state delete counter"),
            (LINEAR, "state history counter"),
            (LINEAR, "state erase counter"),
        ],
    ),
    "runs": (
        200,
        [
            (CONSTANT, "runs"),
            (CONSTANT, "logs run-7"),
            (CONSTANT, "audit run-7"),
            (CONSTANT, "approve run-10"),
            (CONSTANT, "resolve run-20 --abandon"),
            (CONSTANT, "step build --run new -- true"),
            (CONSTANT, "run job.py --series nightly -- 10"),
            (LINEAR, "cost"),
            (LINEAR, "runs --limit 0"),
            (LINEAR, "logs"),
            (LINEAR, "logs --all --json"),
            (LINEAR, "audit"),
            (LINEAR, "verify"),
            (LINEAR, "copy sqlite:///.stateward/state.db all.stateward"),
            (LINEAR, "copy all.stateward sqlite:///copy.db"),
            (LINEAR, "gc --older-than 0"),
        ],
    ),
    "steps": (
        500,
        [
            (LINEAR, "run job.py --run long -- {size}"),
            (LINEAR, "resumed: run job.py --run long -- {size}"),
            (LINEAR, "logs long"),
            (LINEAR, "audit long --values --format html"),
            (LINEAR, "cost"),
            (CONSTANT, "approve long"),
            (CONSTANT, "step build --run long -- true"),
            (LINEAR, "resolve long --redo work#{half}"),
            (CONSTANT, "resolve long --abandon"),
            (LINEAR, "gc --older-than 0"),
        ],
    ),
    "proposals": (
        500,
        [
            (LINEAR, "read-only: run job.py --run long -- {size}"),
            (LINEAR, "read-only: state load order:10"),
            (LINEAR, "apply proposals.jsonl --dry-run"),
            (LINEAR, "apply proposals.jsonl"),
        ],
    ),
    "files": (
        500,
        [
            (LINEAR, "import memory --source notes"),
            (LINEAR, "import memory --source notes --dry-run"),
            (LINEAR, "step pack --run new --path memory -- true"),
        ],
    ),
}


def measure(folder, line):
    """CPU seconds and peak megabytes."""
    setting, _, typed = line.rpartition(": ")
    environment = os.environ | SETTINGS[setting]
    environment["XDG_CACHE_HOME"] = f"{folder}/{'empty' if setting == 'cold' else ''}"
    with tempfile.TemporaryFile() as value, tempfile.TemporaryFile("w+") as errors:
        value.write(b"1")
        value.seek(0)
        pipes = {"stdin": value, "stdout": subprocess.DEVNULL, "stderr": errors}
        command = [sys.executable, "-m", "stateward", *shlex.split(typed)]
        with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
            _, status, usage = os.wait4(process.pid, 0)
        errors.seek(0)
        assert os.waitstatus_to_exitcode(status) in (0, PAUSED), f"{line}: {errors.read()}"
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def figures(kind, size, commands):
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"XDG_CACHE_HOME": folder}
        fill = [sys.executable, WORKLOADS, kind, str(size)]
        subprocess.run(fill, cwd=folder, env=environment, check=True)
        shutil.copy(WORKLOADS, Path(folder, "job.py"))
        for _, line in commands:
            yield measure(folder, line.format(size=size, half=size // 2))


def compare(kind, size, commands):
    print(f"\n{f'{size:,} and {size * 10:,} {kind}':<62}{'CPU seconds':>20}{'peak MB':>20}")
    sides = [figures(kind, each, commands) for each in (size, size * 10)]
    for (job, line), (time, peak), (time10, peak10) in zip(commands, *sides, strict=True):
        print(
            f"  {line:<51}{job:<9}{time:>7.2f}{time10:>7.2f}{time10 / time:>5.1f}x"
            f"{peak:>7.0f}{peak10:>7.0f}{peak10 / peak:>5.1f}x",
            flush=True,
        )


def main():
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    *_, (time, peak) = figures("facts", 0, [(CONSTANT, "runs")] * 2)
    print(f"`runs` on an empty store: {time:.2f} s, {peak:.0f} MB")
    for argument in sys.argv[1:] or STORES:
        kind, _, size = argument.partition("=")
        usual, commands = STORES[kind]
        compare(kind, int(size or usual), commands)


if __name__ == "__main__":
    main()
