"""The git store beside plain git, on a bare repository on this disk."""

import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from stateward import stores

SAVES = 100
LIVE = 100
ROOT = ".gh-aw/state"


def git(*arguments, stdin=None):
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
    subprocess.run(["git", *identity, *arguments], input=stdin, check=True, capture_output=True)


def repository(name):
    git("init", "--bare", name)
    return f"file://{Path(name).absolute()}"


def timed(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def record():
    return os.urandom(500).hex().encode()


def save(url, stream, count):
    with closing(stores.connect(f"git+{url}")) as store:
        for expected in range(count):
            store.save(stream, expected, record())


def save_with_porcelain(url):
    git("init", "--initial-branch=state", "work")
    synced = "--receive-pack=git -c core.fsync=objects,reference receive-pack"
    for number in range(SAVES):
        Path(f"work/{number}").write_bytes(record())
        git("-C", "work", "add", str(number))
        git("-C", "work", "commit", "--message=Save")
        git("-C", "work", "push", synced, url, "state")


def with_history(commits):
    """A branch of that many git commits, of which the last LIVE are untrimmed."""
    url = repository(f"history-{commits}.git")

    def file(path, data):
        return b"M 644 inline %b\ndata %d\n%b\n" % (f"{ROOT}/{path}".encode(), len(data), data)

    # Pushing them one by one would take many minutes.
    script = []
    for position in range(1, commits + 1):
        script.append(b"commit refs/heads/stateward\ncommitter B <b@b> 0 +0000\ndata 4\nSave\n")
        script.append(file("layout.version", b"1\n"))
        script.append(file(f"main.log/{position // 100 * 100:06}/{position:06}", record()))
    git("-C", f"history-{commits}.git", "fast-import", stdin=b"".join(script))
    with closing(stores.connect(f"git+{url}")) as store:
        store.trim("main", commits - LIVE)
    return url


def cold_start(url):
    os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=os.getcwd())
    with closing(stores.connect(f"git+{url}")) as store:
        assert len(store.load("main", 0, LIVE).commits) == LIVE


def clone(url):
    git("clone", "--branch=stateward", url, tempfile.mkdtemp(dir="."))


def median(work, url):
    return statistics.median(timed(lambda: work(url)) for _ in range(7))


def main():
    ours = SAVES / timed(lambda: save(repository("ours.git"), "main", SAVES))
    plain = SAVES / timed(lambda: save_with_porcelain(repository("plain.git")))
    print(f"Saves a second: {ours:.1f}; git add, commit, push: {plain:.1f}; {ours / plain:.2f}x")

    url = repository("shared.git")
    with ThreadPoolExecutor(8) as pool:
        shared = 80 / timed(lambda: list(pool.map(lambda n: save(url, f"runs/{n}", 10), range(8))))
    print(f"Saves a second by eight writers together: {shared:.1f}; {shared / ours:.2f}x of one")

    starts = []
    for commits in (1000, 10_000):
        url = with_history(commits)
        start, peer = median(cold_start, url), median(clone, url)
        starts.append(start)
        print(
            f"Cold start after {commits:,} commits, {LIVE} live: {start * 1000:.0f} ms; "
            f"git clone: {peer * 1000:.0f} ms; {peer / start:.1f}x faster"
        )
    print(f"Cold start at 10,000 over 1,000: {starts[1] / starts[0]:.2f}x (target: under 2x)")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/cache"
        main()
