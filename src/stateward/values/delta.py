"""The change between two values, so that a growing transcript is stored once.

A delta is JSON, with packed values inside:

    ["same"]
    ["set", value]
    ["text", suffix]                       the old text, continued
    ["proposed", delta]                    a read-only job's change to a run's checkpoint
    ["in", delta]                          a change to the body of a tagged value
    ["dict", [[key, delta], ...], [key]]   keys changed or added; keys removed
    ["list", [part, ...]]                  each ["copy", from, to], ["edit", index, delta]
                                           or ["add", value]
"""

from typing import Any

from msgspec import Raw

from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.values.packing import MAX_NESTING, TWO_LEVELS, Packer, Tagged, pack, unpack
from stateward.values.references import REFERENCES, distrusted

Delta = list[Any]


def diff(old: Any, new: Any, packer: Packer | None = None) -> Delta:
    """`old` is a tree that came from `patch`, so nobody else can have changed it."""
    packer = packer or Packer()
    try:
        return _Differ(packer).diff(old, new, 0)
    except InvalidInputError:
        packer.tree(new)  # Raises the same error with the whole path.
        raise


class _Differ:
    def __init__(self, packer: Packer) -> None:
        self._pack = packer.pack
        self._tree = packer.tree
        self._secrets = packer.secrets

    def diff(self, old: Any, new: Any, depth: int) -> Delta:
        if type(old) is Tagged and old.kind in REFERENCES and self._same(old, new):
            return ["same"]
        if type(old) is Tagged and type(new) is not Tagged:
            new = self._tree(new, depth)
        kind = type(new)
        if kind is not type(old) or depth >= MAX_NESTING:
            pass
        elif kind is list:
            return self._diff_list(old, new, depth)
        elif kind is dict:
            return self._diff_dict(old, new, depth)
        elif self._same(old, new):
            return ["same"]
        elif (
            kind is str
            and len(old) > 100
            and new.startswith(old)
            and not self._hide(new[max(0, len(old) - 10_000) :])
        ):
            return ["text", self._pack(new[len(old) :])]
        elif (
            kind is Tagged
            and old.kind == new.kind not in REFERENCES
            and type(new.body) in (list, dict)
        ):
            return ["in", self.diff(old.body, new.body, depth - (new.kind in TWO_LEVELS))]
        return ["set", self._pack(new, depth)]

    def _diff_dict(self, old: dict[str, Any], new: dict[str, Any], depth: int) -> Delta:
        kept = [key for key in old if key in new]
        if list(new)[: len(kept)] != kept or any(type(key) is not str for key in new):
            return ["set", self._pack(new, depth)]
        if len(new) > len(kept) and self._hide("\0".join(list(new)[len(kept) :])):
            return ["set", self._pack(new, depth)]
        changes = []
        for key, item in new.items():
            if key not in old:
                changes.append([self._pack(key), ["set", self._pack(item, depth + 1)]])
            elif (change := self.diff(old[key], item, depth + 1)) != ["same"]:
                changes.append([pack(key), change])
        removed = [pack(key) for key in old if key not in new]
        return ["dict", changes, removed] if changes or removed else ["same"]

    def _diff_list(self, old: list[Any], new: list[Any], depth: int) -> Delta:
        start = self._run(old, 0, new, 0)
        if start == len(old) == len(new):
            return ["same"]
        parts: list[Any] = [["copy", 0, start]] if start else []
        at = index = start
        # Looking ahead finds what follows a cut. The budget keeps a rewrite of the list linear.
        looks = 3 * len(old)
        while index < len(new):
            item = new[index]
            if at < len(old) and type(old[at]) is Tagged:
                item = self._tree(item, depth + 1)
            ahead = range(at, min(len(old), at + max(looks, 1)))
            found = next((i for i in ahead if self._same(old[i], item)), None)
            looks -= len(ahead) if found is None else found - at
            if found is not None:
                length = self._run(old, found, new, index)
                parts.append(["copy", found, found + length])
                at, index = found + length, index + length
            elif at < len(old) and len(new) - index >= len(old) - at and at == index:
                parts.append(["edit", at, self.diff(old[at], item, depth + 1)])
                at, index = at + 1, index + 1
            else:
                parts.append(["add", self._pack(item, depth + 1)])
                index += 1
        return ["list", parts]

    def _hide(self, text: str | bytes) -> list[Any] | None:
        return self._secrets.hide(text) if self._secrets else None

    def _run(self, old: list[Any], at: int, new: list[Any], index: int) -> int:
        """How many items are the same from these two places on."""
        length = 0
        for was, now in zip(old[at:], new[index:], strict=False):
            if was is not now and not self._same(was, now):
                break
            length += 1
        return length

    def _same(self, old: Any, new: Any) -> bool:
        """Stricter than `==`, for which 1, 1.0 and True are equal and key order is nothing."""
        kind = type(old)
        if kind is Tagged and type(new) in (str, bytes):
            # What a trusted job stores must not rest on a read-only job's reference.
            kinds = REFERENCES if self._secrets and self._secrets.read_only else ("secret",)
            return old.kind in kinds and old.body == self._hide(new)
        if kind is Tagged:
            new = new if type(new) is Tagged else self._tree(new)
            return type(new) is Tagged and old.kind == new.kind and self._same(old.body, new.body)
        if kind is not type(new):
            return False
        if kind is dict:
            for key in old:
                # The copy shares its strings with the caller's value, so `is` usually settles it.
                if key not in new or (
                    old[key] is not new[key] and not self._same(old[key], new[key])
                ):
                    return False
            return [*old] == [*new]
        if kind is list:
            return len(old) == len(new) == self._run(old, 0, new, 0)
        return bool(repr(old) == repr(new) if kind is float else old == new)


def proposed(delta: Raw) -> Raw:
    return Raw(b'["proposed",%b]' % bytes(distrusted(delta)))


def patch(old: Any, delta: Delta) -> Any:
    """Returns the new value. It leaves `old` as it was, and shares the unchanged parts with it."""
    try:
        return _patch(old, delta)
    except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise StateIntegrityError(f"A stored change does not fit its base: {error}.") from error


def _patch(old: Any, delta: Delta) -> Any:
    match delta:
        case ["same"]:
            return old
        case ["proposed", change]:
            return _patch(old, change)
        case ["set", value]:
            return unpack(value)
        case ["text", suffix]:
            return old + unpack(suffix)
        case ["in", change] if old.kind not in REFERENCES:
            return Tagged(old.kind, _patch(old.body, change))
        case ["dict", changes, removed]:
            mapping = old.copy()
            for key in map(unpack, removed):
                del mapping[key]
            for packed, change in changes:
                key = unpack(packed)
                mapping[key] = _patch(old.get(key), change)
            return mapping
        case ["list", parts]:
            return _patch_list(old, parts)
    raise ValueError("unknown operation")


def _patch_list(old: list[Any], parts: list[Any]) -> list[Any]:
    # Each old item is used at most once, so that a few small deltas cannot make a huge value.
    items: list[Any] = []
    used = 0
    for part in parts:
        match part:
            case ["copy", start, end] if used <= start <= end <= len(old):
                items += old[start:end]
                used = end
            case ["edit", at, change] if used <= at:
                items.append(_patch(old[at], change))
                used = at + 1
            case ["add", value]:
                items.append(unpack(value))
            case _:
                raise ValueError("unknown or misplaced part")
    return items
