"""The `for` loops that the calling code is in, and the item that each is at.

Python does not say, so they are read from the compiled code of each function on the stack.
"""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from itertools import dropwhile
from types import CodeType, FrameType

Stack = dict[int, tuple[CodeType, int]]
"""By each frame's id, its code and the instruction that it is at."""

_STORES = ("STORE_FAST", "STORE_DEREF", "STORE_NAME", "STORE_GLOBAL")
_UNPACKS = ("UNPACK_", "EXTENDED_ARG")


def stack(package: str = "") -> Stack:
    """From the innermost frame of that package outwards."""
    frames = dropwhile(
        lambda it: not str(it.f_globals.get("__name__")).startswith(package), _frames()
    )
    return {id(frame): (frame.f_code, frame.f_lasti) for frame in frames}


def items(since: Stack) -> Iterator[dict[str, object]]:
    """The variables of each loop, unless `since` was in that loop too."""
    for frame in _frames():
        code, then = since.get(id(frame), (None, -1))
        # A frame that has not moved since is in no new loop, and reading its code is slow.
        if (code, then) == (frame.f_code, frame.f_lasti) or _is_ours(frame):
            continue
        for body, names in _loops(frame.f_code).items():
            if frame.f_lasti in body and not (code is frame.f_code and then in body):
                yield {name: frame.f_locals.get(name, frame.f_globals.get(name)) for name in names}


def _is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__package__") == __package__


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame
        frame = frame.f_back


@lru_cache(1024)
def _loops(code: CodeType) -> dict[range, list[str]]:
    found: dict[range, list[str]] = {}
    body = range(0)
    for each in dis.get_instructions(code):
        if each.opname == "FOR_ITER":
            body = range(each.offset, each.argval)
        elif body and each.opname.startswith(_STORES):
            # Newer Pythons join two instructions into one.
            names = each.argval if isinstance(each.argval, tuple) else [each.argval]
            found.setdefault(body, []).extend(names[: each.opname.count("STORE")])
            body = range(0) if "LOAD" in each.opname else body
        elif not each.opname.startswith(_UNPACKS):
            body = range(0)
    return found
