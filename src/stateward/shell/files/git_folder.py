"""What is special about the files in a `.git` folder.

Its configuration can hold credentials and commands, so only the settings that make it a working
checkout are ever saved or restored.
"""

import os
import re
from pathlib import Path

from stateward._util.redact import bare_url
from stateward.errors import StatewardError
from stateward.shell import git
from stateward.shell.secrets import as_bytes

_HARMLESS = (
    r"core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|symlinks|autocrlf"
    r"|eol|precomposeunicode|sparsecheckout|sparsecheckoutcone)|index\.sparse|user\.(name|email)"
    r"|extensions\.(objectformat|refstorage|partialclone|worktreeconfig)"
    r"|remote\..+\.(url|pushurl|fetch|tagopt|promisor|partialclonefilter)"
    r"|branch\..+\.(remote|merge)|submodule\.(active|.+\.(url|active))"
)
_POINTER = rb"gitdir: (\.\./)+\.git/modules(/(?!(refs|logs|hooks)\b)\w[\w.-]*)+\n"


def inside(path: Path) -> list[str] | None:
    """The way to `path` from the `.git` that it is or lies in, in small letters."""
    if ".git" not in (text := str(path).lower()):
        return None
    parts = list(Path(text).parts)
    return parts[parts.index(".git") + 1 :] if ".git" in parts else None


def is_config(path: Path) -> bool:
    parts = inside(path) or [""]
    return parts[-1] in ("config", "config.worktree") and not {"refs", "logs"}.intersection(parts)


def is_object(path: Path) -> bool:
    return "objects" in (inside(path) or ()) and not holds_work(path)


def holds_work(path: Path) -> bool:
    """False for git's bookkeeping, such as its index and logs, which a mere look can change."""
    if (parts := inside(path)) is None:
        return True
    way = "/".join(parts)
    return bool(re.search(r"(^|/)(head$|refs/)", way)) and not re.search(r"logs/|remotes/", way)


def can_run(path: Path) -> bool:
    """Hooks, and the file that has git take its hooks and configuration from elsewhere."""
    parts = inside(path) or ()
    return "refs" not in parts and not {"hooks", "commondir"}.isdisjoint(parts)


def packed_branches(path: Path) -> dict[Path, bytes]:
    """For `packed-refs`: the file that each branch would have in another clone."""
    if path.name != "packed-refs" or inside(path) is None:
        return {}
    found = re.findall(rb"(?m)^(\w+) (refs/heads/.+)$", path.read_bytes())
    return {path.parent / os.fsdecode(name): commit + b"\n" for commit, name in found}


def submodule_folder(path: Path, content: bytes) -> Path | None:
    """Where a submodule's `.git` file points. None for a pointer of any other kind."""
    if not re.fullmatch(_POINTER, content, re.IGNORECASE):
        return None
    return (path.parent / content.decode().removeprefix("gitdir: ").strip()).resolve()


def harmless(config: bytes) -> bytes:
    try:
        listed = git.ask(Path("/"), "config", "--file", "-", "--list", "-z", given=config)
    except StatewardError:
        listed = None
    lines = []
    for entry in listed or ():
        key, has_value, value = entry.partition("\n")
        if re.fullmatch(_HARMLESS, key) and "\n" not in value and not value.startswith("ext::"):
            section, _, rest = key.partition(".")
            inner, _, name = rest.rpartition(".")
            if re.match(r"(?i)https?://", value):
                value = bare_url(value.partition("?")[0])
            header = f"{section} {_quoted(inner)}" if inner else section
            lines.append(f"[{header}]\n\t{name} = {_quoted(value) if has_value else 'true'}\n")
    return as_bytes("".join(lines))


def _quoted(text: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
