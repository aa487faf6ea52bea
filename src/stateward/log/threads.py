"""The end of a LangGraph thread, which is all that most reads and writes need.

This machine and the store keep the newest checkpoint, whatever came after it, and the values on
which the next ones will build, each of them whole. Asked about anything earlier, such a fold says
that it has left it out, and the whole thread is read.
"""

from contextlib import suppress
from copy import copy
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from stateward.errors import StateIntegrityError, StatewardError
from stateward.log.cache import Cacheable
from stateward.log.fold import Base, Fold
from stateward.log.records import Forget, Record
from stateward.log.versions import Group, LeftOutError, Version, Versions
from stateward.values import NULL
from stateward.values.packing import Packer, unpack

KIND = "langgraph"

_SHORT_BYTES = 512
_KEPT_WHOLE = "whole", NULL


class _Kept(Struct):
    horizon: str
    size: int
    has_references: bool
    newest: dict[str, str]
    versions: bytes
    """As JSON: those from the horizon on, and the earlier ones that are only bases."""
    wholes: list[tuple[str, str, bool, Any]]
    """A version's id, the part, whether its value is packed, and the value."""
    applied: dict[str, int]


_KEPT = msgspec.msgpack.Decoder(_Kept)
_VERSIONS = msgspec.json.Decoder(tuple[list[Version], list[Version]])


class Thread(Versions, Cacheable, Base):
    layout = "thread 2"

    def reset(self) -> None:
        super().reset()
        self._horizon = ""
        """The id of the checkpoint before which versions are left out."""
        self._left_out = self._loaded = 0
        self._has_lost_some = False

    def apply(self, record: Record[Any]) -> None:
        self._has_lost_some |= type(record.payload) is Forget or record.step in self._by_id
        super().apply(record)

    def is_whole(self) -> bool:
        return not self._horizon

    def sound(self) -> Versions:
        if self._horizon and (
            self._has_lost_some or len(self._by_id) < self._loaded + len(self.entries)
        ):
            raise LeftOutError
        return super().sound()

    def size(self) -> int:
        return super().size() + self._left_out

    def get(self, group: Group, key: str) -> Version | None:
        if self._horizon and "" < _checkpoint_of(group, key) < self._horizon:
            raise LeftOutError
        return super().get(group, key)

    def last(self, group: Group) -> Version | None:
        if not (found := super().last(group)) and self._horizon:
            raise LeftOutError
        return found

    def dump(self) -> bytes:
        with suppress(LeftOutError, StatewardError):
            if newest := self.sound().last(("checkpoints", "")):
                return msgspec.msgpack.encode(self._from(newest.key))
        return b""

    def load(self, data: memoryview) -> None:
        kept = _KEPT.decode(data)
        recent, bases = _VERSIONS.decode(kept.versions)
        for version in recent:
            self._add(version)
        self._by_id.update((version.id, version) for version in bases)
        for at, part, is_packed, value in kept.wholes:
            self._milestones[at, part] = unpack(value) if is_packed else value
        self._horizon, self._newest = kept.horizon, kept.newest
        self._has_references, self._applied = kept.has_references, kept.applied
        self._loaded, self._left_out = len(self._by_id), kept.size - len(self._by_id)

    def copy_to(self, other: Fold) -> None:
        """Versions and values never change, so only the tables that hold them are copied."""
        tables = {name: copy(held) for name, held in vars(self).items()}
        vars(other).update(tables, groups={name: {**held} for name, held in self.groups.items()})

    def _from(self, horizon: str) -> _Kept:
        recent = {
            version.id: version
            for group, versions in self.groups.items()
            for key, version in versions.items()
            if _checkpoint_of(group, key) >= horizon
        }
        wholes = []

        def standing_alone(at: str, part: str) -> tuple[str, Raw]:
            base, change = stored = self._by_id[at].parts[part]
            if base in recent if base else len(change) <= _SHORT_BYTES:
                return stored
            value = self._value(at, part)
            packed = Packer(room=float("inf")).pack(value)
            wholes.append((at, part, packed is not value, packed))
            return _KEPT_WHOLE

        bases: dict[str, Version] = {}
        for part, at in self._newest.items():
            if at not in recent:
                base = bases.setdefault(at, replace(self._by_id[at], parts={}))
                base.parts[part] = standing_alone(at, part)
        alone = [
            replace(version, parts={part: standing_alone(at, part) for part in version.parts})
            for at, version in recent.items()
        ]
        versions = msgspec.json.encode([alone, list(bases.values())])
        size, newest = self.size(), self._newest
        return _Kept(horizon, size, self._has_references, newest, versions, wholes, self._applied)

    def _remove(self, version_id: str) -> None:
        if not self._horizon:  # Otherwise `sound` has the thread read from the store.
            super()._remove(version_id)

    def _value(self, at: str, part: str) -> Any:
        try:
            return super()._value(at, part)
        except StateIntegrityError:
            if self._horizon:
                raise LeftOutError from None
            raise


def _checkpoint_of(group: Group, key: str) -> str:
    return group[2] if len(group) > 2 else key
