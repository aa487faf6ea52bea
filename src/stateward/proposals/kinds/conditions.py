"""Keeps an effect from being performed once its issue or pull request has changed.

Days can pass between deciding on a text and posting it, so the effect itself looks, last of all.
"""

from collections.abc import Mapping
from hashlib import sha256
from typing import Annotated, Any

from msgspec import Meta

from stateward.proposals.kinds.repository import Arguments, Repository
from stateward.runs.effects import Skipped

LabelName = Annotated[str, Meta(min_length=1, max_length=100)]
SKIPPED = "skipped"
"""In the result of an effect that was not performed: why."""
OUTDATED = "outdated"
"""Beside it: the number of the issue for which the run's workflow is to be started again."""
_OF_COMMIT = "pull-"


class Conditions(Arguments, frozen=True):
    version: Annotated[str, Meta(max_length=64)] = ""
    """What `version_of` must still give."""
    without_labels: Annotated[tuple[LabelName, ...], Meta(max_length=100)] = ()
    or_again: bool = False
    """Whether a change asks for another run. One made with GITHUB_TOKEN starts none by itself."""

    def unmet(self, repository: Repository, number: int) -> Skipped | None:
        """The effect's result, if it is to be skipped."""
        if not (self.version or self.without_labels):
            return None
        kind = "pulls" if self.version.startswith(_OF_COMMIT) else "issues"
        item = repository.client.get(f"{repository.path}/{kind}/{number}")
        if self.version and self.version != version_of(item):
            again = {OUTDATED: number} if self.or_again and item.get("state") != "closed" else {}
            return Skipped({SKIPPED: f"#{number} has changed since it was read.", **again})
        present = {label["name"].casefold() for label in item.get("labels") or ()}
        if present.intersection(map(str.casefold, self.without_labels)):
            return Skipped({SKIPPED: f"#{number} has been given another label."})
        return None


def version_of(item: Mapping[str, Any]) -> str:
    """Of an issue's text or a pull request's commit, and whether it is closed."""
    head = (item.get("head") or {}).get("sha")
    content = head or [(item.get(part) or "").split() for part in ("title", "body")]
    digest = sha256(ascii([content, item.get("state") == "closed"]).encode()).hexdigest()
    return (_OF_COMMIT if head else "") + digest[:16]
