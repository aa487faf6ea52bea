"""Adds files to a repository without losing anything that is in it."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from stateward._util.documents import MAX_YAML_BYTES, parse_yaml, read_bytes
from stateward.cli.init.templates import CONFIG
from stateward.errors import InvalidInputError


def plan(
    root: Path,
    files: Mapping[str, str],
    sections: Iterable[str],
    warn: Callable[[str], None],
    *,
    force: bool,
) -> dict[str, bytes]:
    """The files that would change. `sections` is YAML for the config, which is only added to."""
    changes, taken = {}, []
    for name, text in files.items():
        if not (root / name).exists() or _read(root / name).replace("\r\n", "\n") != text:
            changes[name] = text.encode()
            taken += [name] * (root / name).exists()
    if taken and not force:
        raise InvalidInputError(
            f"These files exist and differ, so nothing was written: {', '.join(taken)}. "
            "--force replaces them."
        )
    other = CONFIG.replace(".yml", ".yaml")
    name = other if (root / other).exists() and not (root / CONFIG).exists() else CONFIG
    old = _read(root / name) if (root / name).exists() else ""
    if (new := _extended(old, name, sections, warn)) != old:
        changes[name] = new.encode()
    return changes


def _extended(text: str, name: str, sections: Iterable[str], warn: Callable[[str], None]) -> str:
    present = _sections(text, name)
    ending = "\r\n" if "\r\n" in text else "\n"
    for part in sections:
        # Each top-level key, with the comments above it.
        for block in re.findall(r"(?m)(?:^#.*\n)*^\w.*\n(?:^(?:[ \t].*)?\n)*", part):
            [(key, wanted)] = _sections(block, name).items()
            if key not in present:
                present[key] = wanted
                before = text.rstrip("\r\n") + ending * 2 if text.strip() else ""
                text = before + (block.rstrip() + "\n").replace("\n", ending)
            elif present[key] != wanted:
                warn(f"{name} keeps its own `{key}`. A new one would say:\n{block.rstrip()}")
    _sections(text, name)  # Appending does not suit every style of YAML.
    return text


def _sections(text: str, name: str) -> dict[str, object]:
    parsed = parse_yaml(text, name) or {}
    if not isinstance(parsed, dict):
        raise InvalidInputError(f"{name} must hold sections, such as `state_persistence:`.")
    return {str(key).strip().lower().replace("-", "_"): value for key, value in parsed.items()}


def _read(path: Path) -> str:
    try:
        return read_bytes(path, MAX_YAML_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8. Save it as that first.") from None
