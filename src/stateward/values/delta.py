"""The change between two values, so that a growing transcript is stored once.

A delta is JSON, with packed values inside:

    ["same"]
    ["set", value]
    ["text", suffix]                       the old text, continued
    ["dict", [[key, delta], ...], [key]]   keys changed or added; keys removed
    ["list", [part, ...]]                  each ["copy", from, to], ["edit", index, delta]
                                           or ["add", value]
"""

from typing import Any

from stateward.errors import InvalidInputError, StateIntegrityError
from stateward.values import MAX_NESTING, is_model, pack, unpack

Delta = list[Any]


def diff(old: Any, new: Any, depth: int = 0) -> Delta:
    """`old` came from `patch`, so nobody else can have changed it."""
    try:
        return _diff(old, new, depth)
    except InvalidInputError:
        pack(new, depth)  # Raises the same error with the whole path.
        raise


def _diff(old: Any, new: Any, depth: int) -> Delta:
    kind = type(new)
    if kind is not type(old) or depth >= MAX_NESTING:
        if type(old) is dict and is_model(new):
            return _diff(old, unpack(pack(new, depth)), depth)
    elif kind is list:
        return _diff_list(old, new, depth)
    elif kind is dict:
        return _diff_dict(old, new, depth)
    elif same(old, new):
        return ["same"]
    elif kind is str and len(old) > 100 and new.startswith(old):
        return ["text", pack(new[len(old) :])]
    return ["set", pack(new, depth)]


def _diff_dict(old: dict[str, Any], new: dict[str, Any], depth: int) -> Delta:
    kept = [key for key in old if key in new]
    if list(new)[: len(kept)] != kept or any(type(key) is not str for key in new):
        return ["set", pack(new, depth)]
    changes = []
    for key, item in new.items():
        change = _diff(old[key], item, depth + 1) if key in old else ["set", pack(item, depth + 1)]
        if change != ["same"]:
            changes.append([pack(key), change])
    removed = [pack(key) for key in old if key not in new]
    return ["dict", changes, removed] if changes or removed else ["same"]


def _diff_list(old: list[Any], new: list[Any], depth: int) -> Delta:
    start = _run(old, 0, new, 0)
    if start == len(old) == len(new):
        return ["same"]
    parts: list[Any] = [["copy", 0, start]] if start else []
    at = index = start
    # Looking ahead finds what follows a cut. The budget keeps a rewrite of the whole list linear.
    looks = 3 * len(old)
    while index < len(new):
        ahead = range(at, min(len(old), at + max(looks, 1)))
        found = next((i for i in ahead if same(old[i], new[index])), None)
        looks -= len(ahead) if found is None else found - at
        if found is not None:
            length = _run(old, found, new, index)
            parts.append(["copy", found, found + length])
            at, index = found + length, index + length
        elif at < len(old) and len(new) - index >= len(old) - at and at == index:
            parts.append(["edit", at, _diff(old[at], new[index], depth + 1)])
            at, index = at + 1, index + 1
        else:
            parts.append(["add", pack(new[index], depth + 1)])
            index += 1
    return ["list", parts]


def _run(old: list[Any], at: int, new: list[Any], index: int) -> int:
    """How many items are the same from these two places on."""
    length = 0
    for was, now in zip(old[at:], new[index:], strict=False):
        if was is not now and not same(was, now):
            break
        length += 1
    return length


def same(old: Any, new: Any) -> bool:
    """Stricter than `==`, for which 1, 1.0 and True are equal and key order is nothing."""
    kind = type(old)
    if kind is not type(new):
        return kind is dict and is_model(new) and same(old, unpack(pack(new)))
    if kind is dict:
        for key in old:
            # The copy shares its strings with the caller's value, so `is` usually settles it.
            if key not in new or (old[key] is not new[key] and not same(old[key], new[key])):
                return False
        return [*old] == [*new]
    if kind is list:
        return len(old) == len(new) == _run(old, 0, new, 0)
    return bool(repr(old) == repr(new) if kind is float else old == new)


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
        case ["set", value]:
            return unpack(value)
        case ["text", suffix]:
            return old + unpack(suffix)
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


def clone(value: Any) -> Any:
    """A copy of what `patch` returned, for a caller who may change it."""
    if type(value) is list:
        return [clone(item) for item in value]
    if type(value) is dict:
        return {key: clone(item) for key, item in value.items()}
    return value
