"""State kept as the comments of one GitHub issue."""

from stateward.stores.github_issues.store import IssuesStore, connect

__all__ = ["IssuesStore", "connect"]
