"""The git store: streams as files on an orphan branch.

Each update is one git commit whose parent is the tip that the update was checked against, and a
push with a lease on that tip is the conditional write. The branch arbitrates between all streams at
once, so a push can lose to a writer of another stream. That is no conflict: the update is checked
again on the new tip and pushed again.

Dropping the history is one more such update: a commit with the tip's files and no parent. Every
stream stays as it was, so to other clients it is only a new tip.
"""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TypeVar

from stateward.errors import (
    StateAccessDeniedError,
    StateServiceUnavailableError,
)
from stateward.stores.git.commits import UNCHECKED, Commit
from stateward.stores.git.layout import Layout, other_stores
from stateward.stores.git.mirror import Mirror
from stateward.stores.git.objects import DamagedMirrorError
from stateward.stores.git.remote import Address
from stateward.stores.git.turns import Turns
from stateward.stores.protocol import PAGE_BYTES, Guarantees, Note, Page, head_moved

_T = TypeVar("_T")
_FULL = re.compile("No space left|[Qq]uota exceeded")


def connect(url: str) -> "GitStore":
    return GitStore(Address.parse(url))


class GitStore:
    def __init__(self, address: Address, ref: str = "") -> None:
        self.guarantees = Guarantees(
            browsable=True, versioned=True, require_write_access=self.require_write_access
        )
        self._address = address
        self._ref = ref or f"refs/heads/{address.branch}"
        self._mirror: Mirror | None = None
        self._cache_failed = False
        self._turns: Turns
        self._unhurried: set[int] = set()
        """The threads that read the tip as it was last seen."""
        self._provisos: dict[int, tuple[str, int]] = {}
        self._lock = threading.Lock()

    def save(self, stream: str, expected: int, data: bytes, note: Note | None = None) -> None:
        pushed, proviso = False, self._provisos.get(threading.get_ident())

        def append(layout: Layout) -> Commit | None:
            nonlocal pushed
            floor, head = layout.bounds(stream)
            if head == expected and (not proviso or layout.bounds(proviso[0])[1] == proviso[1]):
                pushed = True
                return layout.changed(layout.append(stream, expected + 1, data))
            # An HTTP client resends a request whose reply was lost, so a push can lose to itself.
            if pushed and floor <= expected < head and layout.holds(stream, expected + 1, data):
                raise StateServiceUnavailableError(
                    f"The reply to a push to {stream} was lost. The push may have landed."
                )
            return None

        text = note.text if note else f"Append to {stream}"
        if not self._update(append, text, f"{stream} {expected + 1}"):
            raise head_moved(stream, expected)

    def require_write_access(self) -> None:
        """For `doctor`. It changes nothing, and cannot see a rule that protects the branch."""
        self._use(lambda mirror: mirror.rehearse_push())

    def load(self, stream: str, after: int, limit: int) -> Page:
        def read(mirror: Mirror) -> Page:
            layout = self._newest(mirror)
            floor, head = layout.bounds(stream)
            first = max(after, floor) + 1
            files = layout.files(stream, range(first, min(head + 1, first + limit)))
            commits, size = [], 0
            for data in mirror.blobs(files):
                commits.append(data)
                size += len(data)
                if size > PAGE_BYTES:
                    break
            return Page(floor, head, commits)

        return self._use(read)

    def list(self, prefix: str) -> Sequence[str]:
        return self._use(lambda mirror: sorted(self._newest(mirror).streams(prefix)))

    def trim(self, stream: str, through: int) -> None:
        def cut(layout: Layout) -> Commit | None:
            changes = layout.trim(stream, through)
            return layout.changed(changes) if changes else None

        self._update(cut, f"Trim {stream} through position {through}", stream)

    @contextmanager
    def provided(self, stream: str, head: int) -> Iterator[None]:
        self._provisos[threading.get_ident()] = stream, head
        try:
            yield
        finally:
            del self._provisos[threading.get_ident()]

    @contextmanager
    def one_reading(self) -> Iterator[None]:
        self._use(Mirror.refresh)
        newly = {threading.get_ident()} - self._unhurried
        self._unhurried |= newly
        try:
            yield
        finally:
            self._unhurried -= newly

    def drop_history(self, verify: Callable[[], object]) -> None:
        def is_unchecked(mirror: Mirror) -> bool:
            mirror.refresh()
            return bool(mirror.tip.parent) and mirror.tip.history == UNCHECKED

        def restart(layout: Layout) -> Commit | None:
            assert self._mirror
            if (root := layout.without_history()) and self._mirror.disk:
                self._mirror.disk.drop(self._mirror.tip.oid)
            return root

        def sweep(mirror: Mirror) -> None:
            mirror.forget()
            if mirror.disk:
                mirror.disk.sweep(self._ref)

        # The history is what an edit that damaged the store would be undone from.
        if self._use(is_unchecked):
            verify()
        self._update(restart, "Drop the history", "history")
        self._use(sweep)

    def copies(self) -> Iterator[tuple[str, "GitStore"]]:
        def find(mirror: Mirror) -> Sequence[str]:
            mirror.reset()
            try:
                return other_stores(mirror)
            finally:
                mirror.reset()

        for ref in self._use(find):
            with closing(GitStore(self._address, ref)) as copy, copy.one_reading():
                yield ref, copy

    def close(self) -> None:
        # Another thread may be waiting for a remote that hangs.
        while not self._lock.acquire(timeout=0.2):
            if mirror := self._mirror:
                mirror.interrupt()
        try:
            if self._mirror:
                self._mirror.close()
            self._mirror = None
        finally:
            self._lock.release()

    def _use(self, work: Callable[[Mirror], _T]) -> _T:
        with self._lock:
            if not (mirror := self._mirror):
                mirror = self._mirror = self._new_mirror()
                self._turns = Turns(mirror)
            try:
                if mirror.is_bloated():
                    mirror.reset()
                try:
                    return work(mirror)
                except DamagedMirrorError:
                    mirror.reset(whole=True)
                    return work(mirror)
            except (OSError, StateServiceUnavailableError) as error:
                # A push may have landed, so the next try is left to the caller.
                if not self._cache_failed and _FULL.search(str(error)):
                    self._cache_failed, self._mirror = True, None
                    with suppress(OSError):
                        mirror.reset()  # Frees the room, for the remembered head.
                    mirror.close()
                if not isinstance(error, OSError):
                    raise
                raise StateServiceUnavailableError(f"The git store failed: {error}.") from error

    def _new_mirror(self) -> Mirror:
        """Where the cache is full or read-only, the copy goes to a temporary folder."""
        if not self._cache_failed:
            with suppress(OSError):
                return Mirror(self._address.resolve(), self._ref)
            self._cache_failed = True
        try:
            return Mirror(self._address.resolve(), self._ref, temporary=True)
        except OSError as error:
            raise StateAccessDeniedError(
                f"The git store has nowhere to keep its copy of the branch: {error}. Set "
                "XDG_CACHE_HOME to a folder that you can write to."
            ) from error

    def _newest(self, mirror: Mirror) -> Layout:
        if not (mirror.has_synced and threading.get_ident() in self._unhurried):
            mirror.refresh()
        return Layout(mirror)

    def _update(self, plan: Callable[[Layout], Commit | None], text: str, what: str) -> bool:
        """Pushes what `plan` makes of the tip. False if it finds nothing to do on the newest."""

        def update(mirror: Mirror) -> bool:
            # The tip last seen is usually still the newest, and the push fails if it is not.
            draft = plan(Layout(mirror)) if mirror.has_synced else None
            draft = draft or plan(self._newest(mirror))
            self._turns.begin()
            while draft:
                if self._turns.wait() and not (draft := plan(Layout(mirror))):
                    break
                if self._turns.push(mirror.commit(draft, text, what)):
                    return True
                draft = plan(Layout(mirror))
            return False

        return self._use(update)
