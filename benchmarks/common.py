"""What several benchmarks share."""

import os
import sysconfig
from contextlib import contextmanager
from pathlib import Path

_SLICE = 2048
_KEY = "a key for benchmarks, which guards nothing"


def slices(count):
    """The text of a transcript: that many 2 KB slices of Python's standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(file.read_text(encoding="utf-8") for file in files)
    return [text[n * _SLICE : (n + 1) * _SLICE] for n in range(count)]


@contextmanager
def keyed(wanted=True):
    """Stores that are opened meanwhile, also by child processes, are encrypted or are plain."""
    os.environ["STATE_ENCRYPTION_KEY"] = _KEY if wanted else ""
    try:
        yield
    finally:
        os.environ.pop("STATE_ENCRYPTION_KEY", None)
