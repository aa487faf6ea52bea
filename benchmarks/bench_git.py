"""The git store on a bare repository on this disk: its speed, its fairness and its growth.

Usage: bench_git.py [speed] [turns] [download] [gc]

It uses only the public interface, so an older version's Python can run it too.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from base64 import b64encode
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from common import slices
from msgspec.structs import replace

import stateward
from stateward import stores
from stateward.stores.sqlite import SqliteStore

STEPS = 100
TEXTS = [text[:300] for text in slices(3)]


def git(*arguments, stdin=None):
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
    subprocess.run(["git", *identity, *arguments], input=stdin, check=True, capture_output=True)


def folder():
    return Path(tempfile.mkdtemp(dir=".")).absolute()


def repository():
    git("init", "--bare", "--template=", path := folder())
    return path


def size(path, pattern="**/*"):
    return sum(file.stat().st_size for file in path.glob(pattern) if file.is_file())


@contextmanager
def calls(delay=0):
    """Counts the calls to the remote by clients that start within it, and delays each."""
    scripts, made = folder(), Counter()
    log, wait = scripts / "log", f"sleep {delay};" if delay else ""
    log.touch()
    (scripts / "git").write_text(
        "#!/bin/sh\nfor word; do case $word in push|receive-pack|fetch|ls-remote) "
        f"echo $word >> '{log}'; {wait} break;; esac; done\nexec '{shutil.which('git')}' \"$@\"\n"
    )
    (scripts / "git").chmod(0o755)
    with patch.dict(os.environ, PATH=f"{scripts}{os.pathsep}{os.environ['PATH']}"):
        yield made
    made.update(log.read_text().split())


def night(store):
    with stateward.open(store) as state, state.run(series="nightly") as run:
        for text in TEXTS:
            run.step("note", str, text)


def stepping(steps):
    """Returns the seconds that the steps took."""
    with stateward.open(f"git+{repository()}") as state, state.run("r") as run:
        run.step("first", int, 0)
        started = time.perf_counter()
        for number in range(steps):
            run.step("next", int, number)
        return time.perf_counter() - started


def porcelain():
    remote, work = repository(), folder()
    git("init", "--initial-branch=state", work)
    synced = "--receive-pack=git -c core.fsync=objects,reference receive-pack"
    started = time.perf_counter()
    for number in range(STEPS // 4):
        (work / str(number)).write_text(os.urandom(250).hex())
        git("-C", work, "add", str(number))
        git("-C", work, "commit", "--message=Save")
        git("-C", work, "push", synced, remote, "state")
    return STEPS // 4 / (time.perf_counter() - started)


def speed():
    ours, plain = STEPS / stepping(STEPS), porcelain()
    print(f"Steps a second: {ours:.1f}; git add, commit, push: {plain:.1f}; {ours / plain:.2f}x")
    with calls() as few:
        stepping(0)
    with calls() as more:
        stepping(10)
    print(f"Calls to the remote for each step: {(more.total() - few.total()) / 10:g} (target: 1)")


def turns():
    url, end = f"git+{repository()}", time.monotonic() + 15

    def write(number):
        with closing(stores.connect(url)) as store:
            times = [time.monotonic()]
            while times[-1] < end:
                store.save(f"runs/{number}", len(times) - 1, b"step")
                times.append(time.monotonic())
        return [later - earlier for earlier, later in pairwise(times)]

    with calls(0.3), ThreadPoolExecutor(8) as pool:
        waits = list(pool.map(write, range(8)))
    print(
        f"Eight writers at 300 ms a call: longest wait {max(map(max, waits)):.1f} s (target: 15); "
        f"saves by each: {sorted(map(len, waits))}"
    )


def after_nights(nights, *, collected):
    """A branch as that many runs leave it. Pushing each commit would take minutes."""
    with closing(SqliteStore(str(folder() / "state.db"))) as store:
        store.guarantees = replace(stores.connect("git+origin").guarantees, local=True)
        store.provided = lambda stream, head: nullcontext()  # It has no other writer.
        for _ in range(nights - 1):
            night(store)
        if collected:
            store.guarantees = stores.Guarantees(browsable=True, local=True)
            collect(store)
        files = {"layout.version": b"1\n"}
        for name in store.list(""):
            page = store.load(name, 0, 10**6)
            files |= {f"{name}.floor": b"%d\n" % page.floor} if page.floor else {}
            for at, data in enumerate(page.commits, page.floor + 1):
                files[f"{name}.log/{at // 100 * 100:06}/{at:06}"] = data
    script = [b"commit refs/heads/stateward\ncommitter B <b@b> 0 +0000\ndata 4\nCopy\n"]
    for path, data in files.items():
        script.append(b"M 644 inline .gh-aw/state/%b\n" % path.encode())
        script.append(b"data %d\n%b\n" % (len(data), data))
    git("-C", path := repository(), "fast-import", stdin=b"".join(script))
    night(f"git+{path}")
    return f"git+{path}"


def download():
    for collected in (False, True):
        figures = []
        for nights in (40, 400):
            url, cache = after_nights(nights, collected=collected), folder()
            with patch.dict(os.environ, XDG_CACHE_HOME=str(cache)), calls() as made:
                night(url)
            figures.append((size(cache, "**/*.pack"), made["fetch"]))
        (small, few), (large, many) = figures
        print(
            f"A new runner's download {'after' if collected else 'without'} gc: "
            f"{small / 1000:.0f} KB in {few} fetches at 40 runs, {large / 1000:.0f} KB in {many} "
            f"at 400; {large / small:.1f}x (target: 2)"
        )


def collect(url):
    with stateward.open(url) as state:
        state.gc(older_than=0)


def gc():
    sizes = []
    for regularly in (False, True):
        path, clone = repository(), folder()
        for number in range(1, 9):
            night(f"git+{path}")
            if regularly and number % 2 == 0:
                collect(f"git+{path}")
        git("clone", "--mirror", f"file://{path}", clone)
        sizes.append((size(path / "objects"), size(clone, "**/*.pack")))
    (disk, clone), (disk_after, clone_after) = sizes
    print(
        f"The repository with regular gc, over none: {disk_after / disk:.2f}x on disk, "
        f"{clone_after / clone:.2f}x in a clone (target: 1)"
    )
    counts = []
    for nights in (10, 100):
        collect(url := after_nights(nights, collected=True))
        with calls() as made:
            collect(url)
        counts.append(made.total())
    print(f"Calls of a gc with nothing to do: {counts[0]} at 10 runs, {counts[1]} at 100")
    url = f"git+{(path := repository())}"
    with stateward.open(url) as state, state.run("short") as run:
        run.step("build", lambda: run.attach(os.urandom(1_000_000)))
    before = size(path / "objects")
    collect(url)
    print(
        f"A short run with a file: {before // 1000} KB, after gc {size(path / 'objects') // 1000}"
    )


if __name__ == "__main__":
    parts = [part for part in (speed, turns, download, gc) if part.__name__ in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as top:
        os.chdir(top)
        os.environ["XDG_CACHE_HOME"] = f"{top}/cache"
        for key in ("", b64encode(os.urandom(32)).decode()):
            print("With a key" if key else "Without a key")
            with patch.dict(os.environ, {"STATE_ENCRYPTION_KEY": key} if key else {}):
                for part in parts or (speed, turns, download, gc):
                    if not (key and part is turns):
                        part()
