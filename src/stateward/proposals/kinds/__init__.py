"""The built-in effect kinds."""

from stateward.proposals.kinds import comment, label, notify, pull_request, review
from stateward.runs.kinds import EffectKind

BUILT_IN: dict[str, EffectKind] = {
    kind.name: kind
    for kind in (
        comment.KIND,
        label.KIND,
        notify.KIND,
        pull_request.KIND,
        review.KIND,
    )
}
