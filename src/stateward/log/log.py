"""The log of one namespace of a store: its identity, its keys and its streams."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from stateward._observe import telemetry
from stateward._observe.notify import Notifier
from stateward._util import forks
from stateward._util.clock import Clock
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateIntegrityError,
    StatewardError,
)
from stateward.log.acting import named
from stateward.log.backend import Backend, stream_name
from stateward.log.cache import C, CachedStream, FoldCache
from stateward.log.codec import META, Codec, unsealed
from stateward.log.fold import Base, Recorder
from stateward.log.keys import Keyring, master_key
from stateward.log.records import Actor, Genesis, Keys, Record
from stateward.log.stream import F, Stream
from stateward.log.witness import MAIN as MAIN
from stateward.log.witness import Witness
from stateward.stores.protocol import StateStoreClient

if TYPE_CHECKING:
    from stateward.log.journal import Journal

VECTORS = "search/vectors"


class Log:
    """With `proposals`, it never writes to the store: appends go to that file."""

    def __init__(
        self,
        store: StateStoreClient,
        *,
        namespace: str = "",
        keys: Sequence[str] = (),
        compression: str = "gzip",
        proposals: str = "",
        clock: Clock | None = None,
        notifier: Notifier | None = None,
        witness: Witness | None = None,
        cache: FoldCache | None = None,
    ) -> None:
        self.namespace = namespace
        self.clock = clock or Clock()
        self.notifier = notifier or Notifier()
        self.witness = witness or Witness()
        self.cache = cache or FoldCache()
        self.backend = Backend(store, self.clock, namespace)
        self.sealed = bool(keys)
        self._actor = Actor.from_environment()
        masters = [master_key(key) for key in keys]
        self.codec = Codec(self.backend, masters, compression, self._actor, self._load_meta)
        self.proposals = proposals and os.path.abspath(proposals)
        self.read_only = bool(proposals)
        self.journal: Journal | None = None
        if proposals:
            from stateward.log import journal

            self.journal = journal.Journal(proposals, masters, self.clock)
        self._meta = Stream(self, META, Recorder())
        self._keys: Keys | None = None
        self._identified = False
        self._data_streams: dict[str, set[str]] = {}
        self._preparing = threading.RLock()
        if not self.sealed and self.backend.guarantees.versioned:
            self.backend.beginning = self._unless_sealed

    __reduce__ = forks.refuse_pickling

    @property
    def actor(self) -> Actor:
        """Who a commit that was made here and now would name."""
        return named(self._actor)

    def stream(self, name: str, fold: F, base: Base | None = None) -> Stream[F]:
        """In a read-only job, `base` is where the store's own state is kept: see `Overlay`."""
        if self.journal:
            return self.overlay(Stream(self, name, base or Recorder()), fold)
        return Stream(self, name, fold)

    def overlay(self, stored: Stream[Any], fold: F) -> Stream[F]:
        """The stream with this read-only job's proposals laid over it."""
        from stateward.log.overlay import Overlay

        assert self.journal
        return Overlay(self, stored.name, fold, stored, self.journal)

    def cached(self, name: str, fold: C) -> CachedStream[C] | None:
        """None without a cache, and in a read-only job, whose folds hold its proposals too."""
        if self.journal or not self.cache.stem:
            return None
        return CachedStream(self, name, fold, self.cache)

    def data_stream(self, folder: str, name: str) -> str:
        """With a key it does not show the name, unless it is from before the store was sealed."""
        folder = f"data/{folder}"
        shown, hidden = stream_name(folder, name), stream_name(folder, name, readable=False)
        if not self.sealed:
            return shown
        self.prepare(writing=False)
        with self._meta.lock:
            founding = [r.payload for r in self._meta.fold.records if r.header.position == 1]
        if not founding or any(isinstance(payload, Keys) for payload in founding):
            return hidden
        # Asking for the stream itself would show the server the name of a new one.
        if folder not in self._data_streams:
            self._data_streams[folder] = set(self.backend.list(f"{folder}/"))
        held = self._data_streams[folder]
        return shown if shown in held and hidden not in held else hidden

    def streams(self) -> list[str]:
        """Every stream but `meta` and the blobs."""
        return [MAIN, *(n for at in ("runs/", "data/", "search/") for n in self.backend.list(at))]

    def names(self, prefix: str) -> Sequence[str]:
        """The streams under a prefix, with those that a read-only job has only proposed."""
        proposed = self.journal.streams() if self.journal else []
        return sorted({*self.backend.list(prefix), *(n for n in proposed if n.startswith(prefix))})

    def require_writable(self, what: str) -> None:
        if self.journal:
            raise StateAccessDeniedError(
                f"{what} cannot be proposed: STATEWARD_PROPOSALS is set, so this job is read-only. "
                "Do it in a trusted job."
            )

    def prepare(self, *, writing: bool, deadline: float | None = None) -> None:
        """Learns the store's id and keys. Reading a plain store needs neither, and makes none."""
        # Until the store is rotated to the first key, each write asks whether it has been.
        if self._identified and not (writing and self.codec.keyring.is_under_old_key):
            return
        if not (writing or self.sealed):
            return
        self._load_meta(deadline)
        if writing and not self._identified:
            with self._preparing:
                try:
                    if self._meta.append(self._genesis):
                        telemetry.logger("log").info("The store was empty. Starting a new one.")
                finally:
                    with self._meta.lock:
                        if not self._identified:
                            self.codec.store_id = ""  # It may be another writer's id that landed.
                self._load_meta()

    def recall_keys(self) -> None:
        """For an outage: opens the keys that the store had when this machine last reached it."""
        with self._meta.lock, suppress(StatewardError):
            if self.sealed and not self.codec.keyring.current and (keys := self.witness.keys()):
                store = self.witness.head(META).store
                self.codec.keyring = Keyring.open(keys, self.codec.masters, store)

    def require_key(self) -> None:
        """Raises if it has no key, and the store has been sealed since it was opened."""
        if not self.sealed:
            self._load_meta()

    @contextmanager
    def _unless_sealed(self) -> Iterator[None]:
        """A push that loses to a seal's is made again, and the history would keep it for good."""
        try:
            with self.backend.provided(META, self._meta.head().position):
                yield
        except StateConflictError:
            self.require_key()
            raise

    def identity(self) -> str:
        """The store's id, or nothing if it was never written."""
        self._meta.refresh()
        return self._meta.head().store

    def report(self, error: StateIntegrityError) -> None:
        self.notifier.alert("integrity", str(error))

    def add_key(self) -> None:
        """Adds a data key, and puts all of them under the first of the user's keys."""
        self.require_writable("A change of keys")
        if not self.sealed:
            raise InvalidInputError("No key is set. Set STATE_ENCRYPTION_KEY first.")
        self.prepare(writing=True)

        def decide() -> list[Record[Any]]:
            self._adopt_meta()
            return [Record(self.codec.keyring.extended(self.codec.masters[0], self.codec.store_id))]

        self._meta.append(decide)
        self._load_meta()

    def _genesis(self) -> list[Record[Any]]:
        if self._meta.fold.records:
            return []
        store = self.codec.store_id = os.urandom(8).hex()
        keys = [Record(Keyring().extended(master, store)) for master in self.codec.masters[:1]]
        return [Record(Genesis()), *keys]

    def _load_meta(self, deadline: float | None = None) -> None:
        self._meta.refresh(deadline)
        with self._meta.lock:
            self._adopt_meta()

    def _adopt_meta(self) -> None:
        if not (records := self._meta.fold.records):
            return
        store = self.codec.store_id = records[0].header.store
        keys = next((r.payload for r in reversed(records) if isinstance(r.payload, Keys)), None)
        if keys is None and self.sealed and not self.codec.sealing:
            raise unsealed("the store")
        if keys is not None and keys != self._keys:
            self.codec.keyring, self._keys = Keyring.open(keys, self.codec.masters, store), keys
            self.witness.note_keys(keys)
        self._identified = True
