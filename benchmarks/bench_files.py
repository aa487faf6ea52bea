"""`stateward step --path` on a 1 GB file, beside tar with gzip as a cache action would use it."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MEGABYTES = 1000


def measured(*command):
    """Seconds, and the peak memory in MB."""
    started = time.perf_counter()
    process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - started, usage.ru_maxrss * unit / 1e6


def step(name):
    options = ["--run", "bench", "--path", "large", "--store", "sqlite:///store/state.db"]
    return measured(sys.executable, "-m", "stateward", "step", name, *options, "--", "true")


def stored():
    return sum(path.stat().st_size for path in Path("store").iterdir()) / 1e6


def report(what, ours, theirs):
    print(
        f"{what}: {ours[0]:.1f} s and {ours[1]:.0f} MB of memory (target: under 150); "
        f"tar: {theirs[0]:.1f} s; {theirs[0] / ours[0]:.2f}x as fast"
    )


def main():
    with open("large", "wb") as file:
        for _ in range(MEGABYTES):
            file.write(os.urandom(1_000_000))
    packing = measured("tar", "-czf", "large.tgz", "large")
    report("Save 1 GB", step("first"), packing)

    before = stored()
    with open("large", "r+b") as file:
        file.seek(MEGABYTES * 500_000)
        file.write(os.urandom(1000))
    report("Save after a 1 KB edit", step("second"), packing)
    added, archive = stored() - before, os.path.getsize("large.tgz") / 1e6
    print(
        f"The edit stored {added:.2f} MB (target: under 1); tar: {archive:.0f} MB; "
        f"{archive / added:.0f}x less"
    )

    os.remove("large")
    unpacking = measured("tar", "-xzf", "large.tgz")
    os.remove("large")
    os.remove("large.tgz")
    report("Restore 1 GB", step("second"), unpacking)
    assert os.path.getsize("large") == MEGABYTES * 1_000_000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        main()
