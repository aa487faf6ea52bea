"""Reads a script for signs that it can succeed without finishing its run."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from stateward.github import runtime
from stateward.shell.caller import Caller

_FINISHES = re.compile(r"--finish|stateward\S* (?:wrap\b(?!.*--step)|run\b)")
_MOST_FILES, _LONGEST_SCRIPT = 50, 1_000_000
# What `uses: ./folder`, `make` and `npm run` read without naming it.
_IMPLIED = "action.yml", "action.yaml", "Makefile", "justfile", "package.json"
_YAML = ".yml", ".yaml"
_CALLS_OTHERS = "", ".sh", ".bash", ".zsh", *_YAML

_NOT_CODE = re.compile(r"""\\\n|'[^'\n]*'|"[^"\n]*"|(?<!\S)#.*""")
# After `||`, a bare `exit` passes a failure on.
_LEAVES = re.compile(r"\b(exit|return) +0\b|(?<!\|\| )\b(exit|return) *(;|$)", re.M)
_FINISHES_AND_LEAVES = re.compile(r"--finish[^\n;&]*[;&\s]+(exit|return)\b")
_FUNCTION = re.compile(r"^(?:function )?([\w-]+) *\(\) *\{(.*\}$|(?s:.*?)^\})", re.M)
_SOURCES = re.compile(r"^[ \t]*(?:\.|source) .*", re.M)
_SURE_STEP = re.compile(r"^(\w+=\$\()?(stateward )?step ", re.M)
_BLOCKS = re.compile(r"(?:^|[;&|({]|\bthen |\belse |\bdo )[ \t]*(if|case|fi|esac)(?![^\s;])", re.M)
_OTHERWISE_ENDS = re.compile(r"--finish.*\belse\b.*(--finish|\bexit +[1-9])", re.S)
_CONDITION = re.compile(r"^[ -]*if:(?![ ${]*(success|always)\(\)[ }]*$)", re.M)


def may_leave_open(caller: Caller, after: str = "", *, has_failed: bool = False) -> bool:
    """`after` is the step that ended last. A script that cannot be read gives no sign."""
    with suppress(OSError):
        scripts = caller.scripts()
        if scripts and runtime.in_actions():
            scripts.append(runtime.workspace() / ".github/workflows" / runtime.workflow_file())
        for text, is_yaml in _texts(scripts):
            if finishes := list(_FINISHES.finditer(text)):
                text = _step_around(text, finishes[-1].start()) if is_yaml else text
                if has_failed and not _tolerates(text, after):
                    return False
                return bool(is_yaml and _CONDITION.search(text)) or _may_skip(text, after)
        return 0 < len(scripts) <= _MOST_FILES and not has_failed
    return False


def _call_of(step: str) -> str:
    return rf"""\bstep +["']?{re.escape(step)}["']? .*?-- """


def _tolerates(text: str, step: str) -> bool:
    """Whether the script asks if the step failed, and does not simply fail too."""
    call = _call_of(step)
    asks = rf"\b(el)?if .*{call}|{call}.*\|\| (?!.*\b(exit|return)( +[1-9$]| *$))"
    return bool(re.search(asks, text.replace("\\\n", ""), re.M))


def _may_skip(text: str, after: str) -> bool:
    """Whether an `exit` or a condition can keep the script from its last finish."""
    text = _NOT_CODE.sub(lambda found: "_" * (found[0][0] in "'\""), text)
    if not (finishes := list(_FINISHES.finditer(text))):
        return False
    before, rest = text[: finishes[-1].start()], text[finishes[-1].start() :]
    if done := after and re.search(_call_of(after), before):
        before = before[done.end() :]
        if sure := _SURE_STEP.search(before):
            return _leaves(before[: sure.start()])
    if _leaves(before) or "||" in re.split("[\n;]", before)[-1]:
        return True
    depth = 0
    for word in _BLOCKS.findall(rest):
        if (depth := depth + (1 if word in ("if", "case") else -1)) < 0:
            return not _OTHERWISE_ENDS.search(text)
    return False


def _leaves(text: str) -> bool:
    return bool(_LEAVES.search(_FINISHES_AND_LEAVES.sub("", text)))


def _step_around(workflow: str, at: int) -> str:
    """An `exit` or an `if:` concerns only its own step of the job."""
    starts = [found.start() for found in re.finditer(r"^ *- [\w-]+:", workflow, re.M)]
    begin = max((start for start in starts if start <= at), default=0)
    return workflow[begin : next((start for start in starts if start > at), None)]


def _texts(scripts: list[Path | str]) -> Iterator[tuple[str, bool]]:
    """Adds to `scripts` the files that they name, which may be sourced or called."""
    for script in scripts:
        if isinstance(script, str):
            yield script, False
            continue
        text = _read(script)
        yield _with_exits(text, script.parent), script.suffix in _YAML
        if len(scripts) <= _MOST_FILES and script.suffix in _CALLS_OTHERS and "\0" not in text:
            scripts += sorted(set(_named(text, script.parent)).difference(scripts))


def _read(file: Path) -> str:
    with file.open(errors="replace") as opened:
        return opened.read(_LONGEST_SCRIPT)


def _with_exits(text: str, folder: Path) -> str:
    """Puts an `exit` before each call of a function that has one."""
    if not _FINISHES.search(text):
        return text
    sourced = set(_named(" ".join(_SOURCES.findall(text)), folder))
    for name, body in _FUNCTION.findall("\n".join([text, *map(_read, sourced)])):
        if _leaves(body.replace("return", "")) and not _FINISHES.search(body):
            text = re.sub(
                rf"(?<![\w-]){name}(?=[ ;]|$)(?! *\()", r"exit 0; \g<0>", text, flags=re.M
            )
    return text


def _named(text: str, folder: Path) -> Iterator[Path]:
    """A path may begin with a variable, as in `"$here/lib.sh"`, so its ends are tried too."""
    for word in {".", *re.findall(r"[\w./-]+", text)}:
        ends = {word, *(word[slash.end() :] for slash in re.finditer("/", word))}
        for path in (it / end for it in {folder, Path(), runtime.workspace()} for end in ends):
            paths = [path / name for name in _IMPLIED] if os.path.isdir(path) else [path]
            yield from (it.resolve() for it in paths if os.path.isfile(it) and it.stat().st_size)
