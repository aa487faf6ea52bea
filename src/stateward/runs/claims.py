"""What the rules of replay keep count of: calls, the branches that make them, and failures."""

from collections.abc import Iterator, Mapping
from itertools import count

from msgspec import Struct

tick = count(1).__next__
"""A clock that only says which of two things in this process came first."""


class Branch(Struct, eq=False):
    """A thread, a task, or one piece of work in a pool."""

    born: int
    parent: "Branch | None" = None
    is_task: bool = False
    done: bool = False
    cancelled: bool = False
    """It made its last call while it was being cancelled, as a `finally` block may."""

    def began(self, other: "Branch") -> bool:
        # Nothing says which task made a task, so any older one may have.
        if self.is_task and other.is_task and self.born < other.born:
            return True
        return bool(other.parent and (other.parent is self or self.began(other.parent)))


class Claim(Struct, eq=False):
    """One call, and its place in the run."""

    path: str
    digest: str
    branch: Branch | None
    """None if equal calls may stand in for each other."""
    vague: bool = False
    """The digest does not say all that the call works on, as with a lambda or an opaque object."""
    holds: tuple[object, ...] = ()
    """The objects that the digest leaves out. Another try holds the very same ones."""
    made: int = 0
    step: str = ""
    occurrence: int = 0
    inner: str = ""
    """The step under whose id the calls inside go: an earlier try's, if it made any."""
    maybe_retry: bool = False
    """It shares `inner` with a failed call, but may as well be a loop's next item."""
    new: bool = False
    again: int = 0
    """How often it was made before in this attempt, and ended with no outcome."""
    has_failed: bool = False
    ordered: bool = True
    seen: int = 0

    def is_aside(self) -> bool:
        """In a thread or task, whose rival may be yet to make its first call."""
        return bool(self.branch and self.branch.parent)


class Failed(Struct):
    claim: Claim
    error: BaseException | None
    recorded: bool
    at: int


def is_retry(call: Claim, earlier: Failed) -> bool:
    """True only when that is certain."""
    if earlier.error is None:  # It was before the checkpoint, and its objects are gone.
        return not call.vague
    return list(map(id, call.holds)) == list(map(id, earlier.claim.holds))


def sources(
    error: BaseException | None, known: Mapping[int, Failed], seen: set[int]
) -> Iterator[Failed]:
    """The failures that an error is, or holds, or was raised while handling."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    if id(error) in known:
        yield known[id(error)]
        return
    parts = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for part in (*parts, error.__cause__ or error.__context__):
        yield from sources(part, known, seen)
