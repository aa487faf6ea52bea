"""Versions of a framework's state, on a stream of their own, each stored as what changed.

A version has named *parts*, such as a graph's channels. Each part is a delta against the same part
of an earlier version: its parent's, or else the newest that has such a part. A version names those
bases by a random id, never by position, so it means the same when a read-only job proposes it and
it lands later.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from stateward import values
from stateward._util.decoding import UNDECODABLE
from stateward.errors import StateIntegrityError
from stateward.log.commit import MAX_BODY_BYTES
from stateward.log.entries import Entries
from stateward.log.records import Event, Forget, Record, Stored
from stateward.values import NULL, delta
from stateward.values.packing import Packer
from stateward.values.reading import Reader
from stateward.values.references import Secrets, may_refer

Group = tuple[str, ...]

_RECENT_VALUES = 512
# Reading a history backwards costs this many deltas for each version, however long it is.
_STRIDE = 32
# The kinds of value that have deltas, each with the size up to which it is stored whole: a delta
# would be no shorter, takes longer to find, and makes a reader go through every earlier one.
_WHOLE_BYTES: dict[type, int] = {dict: 512, list: 32, str: 32, bytes: 32}


class Version(Stored, frozen=True):
    """Stored format. A later version with the same group and key replaces this one."""

    name: str = msgspec.field(name="shelf")
    """What the framework calls this state, such as a thread's id."""
    group: Group
    key: str
    parts: dict[str, tuple[str, Raw]]
    """For each part, the id of its base (or nothing) and the delta."""
    label: tuple[str, ...] = ()
    id: str = ""
    """Stored as the name of its entry."""


_VERSION = msgspec.json.Decoder(Version)


class LeftOutError(Exception):
    """A fold that has only the recent versions was asked about others."""


class Versions(Entries):
    """The values that it returns share memory with each other, and must not be changed."""

    def __init__(self, name: str, secrets: Secrets) -> None:
        self.name = name
        # A thread has no step to redo, so it must not lose a secret that no variable holds.
        self._secrets = replace(secrets, keeps_others=True)
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self.groups: dict[Group, dict[str, Version]] = {}
        self._by_id: dict[str, Version] = {}
        self._newest: dict[str, str] = {}
        self._recent: dict[tuple[str, str], Any] = {}
        self._milestones: dict[tuple[str, str], Any] = {}
        self._has_references = False

    def apply(self, record: Record[Any]) -> None:
        super().apply(record)
        payload = record.payload
        if type(payload) is Forget:
            for each in payload.steps:
                self._remove(each)
        elif type(payload) is Event:
            if record.step in self._by_id:
                self._remove(record.step)
            try:
                if payload.name == "version":
                    self._has_references |= may_refer(payload.data)
                    self._add(replace(_VERSION.decode(payload.data), id=record.step))
            except UNDECODABLE:
                pass  # A read-only job can propose anything. `sound` refuses it; clearing works.

    def sound(self) -> "Versions":
        if len(self._by_id) < len(self.entries):
            raise StateIntegrityError(
                f"The stored state of {self.name!r} has a record that this version cannot read. "
                "Upgrade Stateward, or delete that state and start it again."
            )
        return self

    def size(self) -> int:
        return len(self._by_id)

    def get(self, group: Group, key: str) -> Version | None:
        return self.groups.get(group, {}).get(key)

    def last(self, group: Group) -> Version | None:
        """The one with the highest key."""
        return self.get(group, max(self.groups.get(group, ()), default=""))

    def all(self) -> list[Version]:
        return [version for group in self.groups.values() for version in group.values()]

    def everything(self) -> list[Version]:
        """Also the versions that were replaced, on which others may rest. Those come first."""
        return sorted(self._by_id.values(), key=lambda v: self.get(v.group, v.key) is v)

    def adopt(self, versions: Sequence[Version]) -> list[Record[Any]]:
        """Returns the records that copy `everything` of another stream to this one."""
        return [
            _record(replace(version, name=self.name, id=""), version.id) for version in versions
        ]

    def value(self, version: Version, part: str) -> Any:
        return self._value(version.id, part)

    def filled(self, version: Version, part: str) -> Any:
        """The value, with the secrets that it refers to."""
        value = self._value(version.id, part)
        return Reader(None, self._secrets).read(value) if self._has_references else value

    def values(self, version: Version) -> dict[str, Any]:
        return {part: self.filled(version, part) for part in version.parts}

    def put(
        self,
        group: Group,
        key: str,
        parts: Mapping[str, Any],
        *,
        parent: Version | None = None,
        label: tuple[str, ...] = (),
    ) -> Record[Any]:
        """Returns the record to append. The values in `parts` are the fold's from now on."""
        new_id = os.urandom(8).hex()
        changes, whole = dict.fromkeys(parts, ("", NULL)), {}
        for part, value in parts.items():
            base = parent.id if parent and part in parent.parts else self._newest.get(part, "")
            if type(value) in _WHOLE_BYTES and self._is_worth_building_on(base, part, value):
                packer = Packer(secrets=self._secrets)
                change = delta.diff(self._value(base, part), value, packer=packer)
                changes[part] = "" if change[0] == "set" else base, values.encode(change)
                if not (self._has_references or may_refer(changes[part][1])):
                    self._remember((new_id, part), value)
            else:
                whole[part] = value
        changes.update(_whole(whole, self._secrets))
        return _record(Version(self.name, group, key, changes, label), new_id)

    def drop(self, doomed: Sequence[Version]) -> list[Record[Any]]:
        """Returns the records that remove these versions and restate what was built on them."""
        if not doomed:
            return []
        kept = {version.id for version in self.all()} - {version.id for version in doomed}
        records = []
        for version in self.all():
            orphans = [p for p, (base, _) in version.parts.items() if base and base not in kept]
            if version.id in kept and orphans:
                whole = _whole({part: self.value(version, part) for part in orphans})
                restated = replace(version, parts=version.parts | whole, id="")
                records.append(_record(restated, version.id))
        return [*records, forget(self._by_id.keys() - kept)]

    def _is_worth_building_on(self, base: str, part: str, value: Any) -> bool:
        if base not in self._by_id:
            return False
        own_base, change = self._by_id[base].parts[part]
        return bool(own_base) or len(change) > _WHOLE_BYTES[type(value)]

    def _add(self, version: Version) -> None:
        self.name = self.name or version.name
        self._by_id[version.id] = version
        self.groups.setdefault(version.group, {})[version.key] = version
        for part in version.parts:
            self._newest[part] = version.id

    def _remove(self, version_id: str) -> None:
        if not (version := self._by_id.pop(version_id, None)):
            return
        if self.get(version.group, version.key) is version:
            del self.groups[version.group][version.key]
        for part in version.parts:
            if self._newest.get(part) == version.id:
                del self._newest[part]
        self._recent.clear()
        self._milestones.clear()

    def _value(self, at: str, part: str) -> Any:
        chain: list[tuple[str, Raw]] = []
        while at and (at, part) not in self._recent and (at, part) not in self._milestones:
            version = self._by_id.get(at)
            if not version or part not in version.parts or len(chain) > len(self._by_id):
                raise StateIntegrityError(
                    f"The stored state of {self.name!r} rests on a version that was deleted. "
                    "Delete it and start it again."
                )
            chain.append((at, version.parts[part][1]))
            at = version.parts[part][0]
        value = self._recent.get((at, part), self._milestones.get((at, part)))
        for distance, (at, change) in reversed(list(enumerate(chain))):
            value = _patched(value, bytes(change))
            if distance < _STRIDE:
                self._remember((at, part), value)
            elif distance % _STRIDE == 0:
                self._milestones[at, part] = value
        return value

    def _remember(self, place: tuple[str, str], value: Any) -> None:
        self._recent[place] = value
        if len(self._recent) > _RECENT_VALUES:
            del self._recent[next(iter(self._recent))]


def _patched(old: Any, change: bytes) -> Any:
    decoded = msgspec.json.decode(change)
    is_plain = change.startswith(b'["set",') and b'"$' not in change
    return decoded[1] if is_plain else delta.patch(old, decoded)


def _whole(parts: dict[str, Any], secrets: Secrets | None = None) -> dict[str, tuple[str, Raw]]:
    """Packed together, so that they are searched for secrets once. Each keeps its own limits."""
    packed = Packer(room=MAX_BODY_BYTES, secrets=secrets).pack([*parts.values()], depth=-1)
    return {part: ("", values.encode(["set", it])) for part, it in zip(parts, packed, strict=True)}


def _record(version: Version, name: str) -> Record[Any]:
    return Record(Event("version", Raw(msgspec.json.encode(version))), step=name)


def forget(ids: Iterable[str]) -> Record[Any]:
    return Record(Forget("deleted", tuple(sorted(ids))))
