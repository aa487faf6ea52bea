"""Snapshots of files and folders, kept in a run's blobs.

    snapshots = Snapshots(run, root=workspace)
    reference = snapshots.save(["src", "notes.md"])   # record the reference in a step's result
    snapshots.restore(reference, ["src", "notes.md"])  # later, on any machine

A snapshot stores only the chunks that its `Snapshots` has not met in one that it saved, restored
or was told to `reuse`.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from stateward.errors import InvalidInputError, StatewardError
from stateward.shell.files.chunks import Blobs, Chunks
from stateward.shell.files.manifest import read_manifest, write_manifest
from stateward.shell.files.restore import restore
from stateward.shell.files.scan import Scanner
from stateward.shell.files.scope import Scope

__all__ = ["Blobs", "Snapshots"]

_Paths = Iterable[str | os.PathLike[str]]


class Snapshots:
    """Relative paths start at `root`. Not for use by two threads at once.

    Whatever is in `spare`, or is called `.git` or `.stateward`, is neither saved nor restored nor
    removed as part of a folder.
    """

    def __init__(self, blobs: Blobs, root: str | os.PathLike[str] = ".", spare: _Paths = ()):
        self._chunks = Chunks(blobs)
        self._scanner = Scanner(self._chunks)
        self._scope = Scope(Path(root), [Path(path) for path in spare])

    def names(self, paths: _Paths) -> list[str]:
        """`paths` as a snapshot records them: the same however they were spelled or ordered."""
        return self._scope.names(paths)

    def reuse(self, reference: str) -> None:
        """Lets later snapshots share chunks with an earlier one of the same run."""
        read_manifest(self._chunks, reference)

    def save(self, paths: _Paths) -> str:
        """Stores `paths` as they are, also that one does not exist, and returns a reference."""
        try:
            trees = {name: self._scanner.scan(self._scope, name) for name in self.names(paths)}
        except OSError as error:
            raise StatewardError(f"Cannot save {error.filename}: {error.strerror}.") from error
        return write_manifest(self._chunks, trees)

    def restore(self, reference: str, paths: _Paths) -> None:
        """Makes `paths` as they were saved, which removes what has been added to them since.

        The caller names the paths again, so a forged snapshot cannot choose where it is written.
        Nothing on disk changes until all that is needed has been fetched and checked.
        """
        trees = read_manifest(self._chunks, reference)
        names = self.names(paths)
        if unsaved := [name for name in names if name not in trees]:
            raise InvalidInputError(
                f"The snapshot holds {', '.join(trees) or 'nothing'}, and not {unsaved[0]}."
            )
        try:
            restore(self._chunks, self._scope, {name: trees[name] for name in names})
        except OSError as error:
            what = error.filename or ", ".join(names)
            raise StatewardError(f"Cannot restore {what}: {error.strerror}.") from error
