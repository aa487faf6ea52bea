"""State kept in the artifacts of a workflow's runs.

- `scope`: whose artifacts count, and what they are called;
- `scratch`: what the processes of one job share on disk, with the job's upload budget;
- `copies`: numbered copies of a growing byte string, in this run and earlier ones;
- `history`: streams as such a byte string, and how two of them merge or fork;
- `store` and `journal_mirror`: the two users of such copies.
"""

from stateward.stores.artifact.journal_mirror import JournalMirror
from stateward.stores.artifact.store import ArtifactStore, connect

__all__ = ["ArtifactStore", "JournalMirror", "connect"]
