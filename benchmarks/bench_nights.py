"""A `--path` of 200 MB through a read-only job and `apply`, on two nights of a series.

Usage: bench_nights.py [MEGABYTES] [random]
"""

import os
import random
import sys
import tempfile
from pathlib import Path

from bench_files import measured, stored

MEGABYTES = int(sys.argv[1]) if sys.argv[1:] else 200
STATEWARD = [sys.executable, "-m", "stateward"]


def install():
    source = b"".join(path.read_bytes() for path in Path(os.__file__).parent.glob("*.py"))
    draw = random.Random(0)
    Path("modules").mkdir(exist_ok=True)
    for number in range(MEGABYTES * 25):
        start = draw.randrange(len(source) - 40_000)
        data = draw.randbytes(40_000) if "random" in sys.argv else source[start : start + 40_000]
        Path("modules", str(number)).write_bytes(data)


def main():
    for night in (1, 2):
        install()
        before = stored() if night > 1 else 0
        os.environ["STATEWARD_PROPOSALS"] = file = f"proposals-{night}"
        options = ["--series", "nightly", "--path", "modules", "--finish"]
        work = measured(*STATEWARD, "step", "install", *options, "--", "true")
        apply = measured(*STATEWARD, "apply", file)
        growth = f", {stored() / before - 1:.1%} more (target: under 5%)" if before else ""
        print(
            f"Night {night}: step {work[0]:.1f} s and {work[1]:.0f} MB of memory; proposals "
            f"{os.path.getsize(file) / 1e6:.1f} MB; apply {apply[0]:.1f} s and {apply[1]:.0f} MB "
            f"(target: under 200); store {stored():.1f} MB{growth}"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        os.environ["STATEWARD_STORE"] = "sqlite:///store/state.db"
        main()
