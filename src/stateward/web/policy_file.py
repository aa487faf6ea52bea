"""The `policy` section of the config file, as text.

The editor swaps those lines and no others, so comments and layout stay as they were written, and
the file's other sections, which may hold secrets, never reach the browser.
"""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from stateward import config
from stateward._util.documents import MAX_YAML_BYTES, parse_yaml, read_bytes
from stateward._util.sections import Sections
from stateward.errors import InvalidInputError, StateConflictError
from stateward.memory import policy


class Split(Struct):
    section: str
    first_line: int

    @property
    def version(self) -> str:
        return sha256(self.section.encode()).hexdigest()


class Draft(Struct):
    data: bytes
    """The whole file, as it would be saved."""
    written: object
    """Its policy, as a gate takes it."""


class PolicyFile:
    def __init__(self, path: str | None) -> None:
        self.path = Path(path or config.find() or _new_path())
        self._saving = threading.Lock()
        self._existed = self.path.exists()

    def read(self) -> bytes:
        # A file that has gone is an error. Taking it for an empty one would lift every rule.
        self._existed |= self.path.exists()
        return read_bytes(self.path, MAX_YAML_BYTES) if self._existed else b""

    def config_in(self, data: bytes) -> config.Config:
        return config.parse(parse_yaml(data, str(self.path), expand=True), str(self.path))

    def split(self) -> Split:
        self.config_in(data := self.read())
        file = Sections(data, str(self.path))
        span = file.span("policy")
        return Split(file.text[span], file.text.count("\n", 0, span.start) + 1)

    def draft(self, section: str) -> Draft:
        """Raises unless the file would be valid with this section, and otherwise unchanged."""
        data = Sections(self.read(), str(self.path)).holding("policy", section)
        if len(data) > MAX_YAML_BYTES:
            raise InvalidInputError(f"The file would be over {MAX_YAML_BYTES:,} bytes.")
        drafted, saved = self.config_in(data), self.config_in(self.read())
        if replace(drafted, policy=None) != replace(saved, policy=None):
            raise InvalidInputError(
                "Only the `policy:` section is edited here. Begin with that line, and indent the "
                "others under it."
            )
        policy.parse(drafted.policy)
        return Draft(data, drafted.policy)

    def save(self, section: str, version: str, record: Callable[[bytes], None]) -> None:
        """`record` has the new file just before it takes effect, and can stop that by raising."""
        with self._saving:
            if self.split().version != version:
                raise StateConflictError(
                    f"The policy in {self.path} was changed elsewhere, so nothing was saved. Copy "
                    "your text, and open the editor again."
                )
            data, target = self.draft(section).data, self.path.resolve()
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=target.parent) as folder:
                    with open(new := Path(folder, target.name), "wb") as file:
                        file.write(data)
                        file.flush()
                        os.fsync(file.fileno())
                    if target.exists():
                        shutil.copymode(target, new)
                    record(data)
                    new.replace(target)
            except OSError as error:
                raise InvalidInputError(f"Cannot write {self.path}: {error.strerror}.") from error


def _new_path() -> Path:
    here = Path.cwd()
    root = next((folder for folder in (here, *here.parents) if (folder / ".git").exists()), here)
    return root / ".github" / "stateward.yml"
