"""What a back end must do: keep streams of opaque commits, and append conditionally.

A *stream* is a sequence of commits at positions 1, 2, 3 and so on. Its *head* is the last
position taken, and its *floor* the last position trimmed; both are 0 for a stream that was never
written. Stream names have at most 200 characters of `a-z 0-9 - _`, in parts joined by `/`. One
name may be a prefix of another, also at a `/`.

Retry, read-back, compression, encryption and sharding are written once, above this protocol. A
client is used from several threads at once. It raises only Stateward's errors, with the driver's
as the cause and no credential in the message:

- `StateConflictError` when `save` certainly wrote nothing, because the head was another;
- `StateServiceUnavailableError` when the back end is down or slow. A `save` that fails so may
  have landed. No call waits for ever, and the next call reconnects by itself;
- `StateAccessDeniedError` when the credentials are refused;
- `StateIntegrityError` when what the back end holds cannot be a stream.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from msgspec import Struct

from stateward.errors import StateConflictError

PAGE_BYTES = 16_000_000
"""A page of commits ends with the one that takes it past this size."""


class Guarantees(Struct, frozen=True, kw_only=True):
    """What a store promises. The engine refuses work that needs more."""

    max_commit_bytes: int = 10_000_000
    """The largest `data` that `save` takes. Anything larger is sharded before it gets there."""

    arbitrates: bool = True
    """Of two writers that expect the same head, exactly one wins, wherever they run."""

    browsable: bool = False
    """People read the back end directly, so it is given notes and small commits uncompressed."""

    local: bool = False
    """`load` is a read of this machine's disk, and waits for no network and no other process."""

    cheap: bool = False
    """A small write every half minute costs nothing worth counting, so a run has a heartbeat."""

    versioned: bool = False
    """What was trimmed stays in the back end's own history. The client is a `Versioned` too."""

    writable: bool = True
    """False if it is known beforehand that every `save` will be refused."""

    pace: Callable[[], float] | None = None
    """For a store that rations writes: the seconds for which plain steps should now wait."""

    coalescing: Callable[[], AbstractContextManager[None]] | None = None
    """Within it, this thread's saves may be kept back, and are durable only after a later one."""

    purge: Callable[[], None] | None = None
    """For a store whose uploads may carry trimmed commits along: uploads one that has none."""

    warnings: Callable[[], Sequence[str]] | None = None
    """For `doctor`: asks the back end for the settings under which it could lose state."""

    require_write_access: Callable[[], None] | None = None
    """For `doctor`: raises if the credentials may not write. It writes nothing."""

    choose_fork: Callable[[str], None] | None = None
    """For a store that does not arbitrate: goes on from the named side of a fork."""


class Note(Struct, frozen=True):
    """A commit in words, for a browsable store to display. It is never read back.

    Every field may hold users' text. All but `text` are empty when they did not change, and
    always when the store is encrypted.
    """

    text: str
    """A subject line, then perhaps an empty line and details, as in a git commit message."""

    run: str = ""
    status: str = ""
    step: str = ""
    checkpoint: str = ""


class Page(Struct, frozen=True):
    """Part of a stream. `commits[0]` is at position `max(after, floor) + 1`."""

    floor: int
    head: int
    commits: Sequence[bytes]


class StateStoreClient(Protocol):
    @property
    def guarantees(self) -> Guarantees: ...

    def save(self, stream: str, expected: int, data: bytes, note: Note | None = None) -> None:
        """Atomically and durably appends `data` at `expected + 1`, if the head is `expected`.

        A position is taken once, for ever: also after it was trimmed.
        """

    def load(self, stream: str, after: int, limit: int) -> Page:
        """Returns consecutive commits past both `after` and the floor, in order.

        It sees every `save` and `trim` that returned before it began. It gives at most `limit`
        commits, and may give fewer to bound its memory, but at least one if there is one and
        `limit` is not 0. A stream that was never written is `Page(0, 0, [])`. Loading creates
        nothing in the back end, so that it works with read-only credentials.
        """

    def list(self, prefix: str) -> Sequence[str]:
        """Returns the sorted names that start with `prefix` and have an untrimmed commit."""

    def trim(self, stream: str, through: int) -> None:
        """Raises the floor to `through`, then frees the commits up to it.

        The floor never falls. Trimming past the head raises the head with it, which is how a
        compacted stream is copied to a new store.
        """

    def close(self) -> None:
        """Frees connections. Closing twice is harmless."""


def head_moved(stream: str, expected: int) -> StateConflictError:
    """What `save` raises."""
    return StateConflictError(f"The head of {stream} is not at position {expected}.")


class Versioned(Protocol):
    """What `gc`, erasure and sealing need of a back end that keeps every version of the store."""

    def drop_history(self, verify: Callable[[], object]) -> None:
        """Removes every version but the newest, and changes no stream. Writers may carry on.

        If someone may have edited the store by hand, it first calls `verify`, which may raise.
        """

    def copies(self) -> Iterator[tuple[str, StateStoreClient]]:
        """The other stores that a reader of the back end is given, by name, and only to read."""

    def provided(self, stream: str, head: int) -> AbstractContextManager[None]:
        """Within it, this thread's saves also conflict unless `stream` has that head."""

    def one_reading(self) -> AbstractContextManager[None]:
        """Within it, this thread's reads may miss what others have written since it began."""
