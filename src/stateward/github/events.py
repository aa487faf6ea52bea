"""The events that can start a workflow."""

_CHANGED = "created edited deleted"
_THREAD = "edited labeled unlabeled locked unlocked closed reopened"
_WORK = f"{_THREAD} opened assigned unassigned milestoned demilestoned"
_PULL = (
    f"{_WORK} synchronize converted_to_draft ready_for_review review_requested "
    "review_request_removed auto_merge_enabled auto_merge_disabled enqueued dequeued"
)
_ACTIONS = {
    "issues": f"{_WORK} deleted transferred pinned unpinned typed untyped",
    "issue_comment": _CHANGED,
    "pull_request": _PULL,
    "pull_request_target": _PULL,
    "pull_request_review": "submitted edited dismissed",
    "pull_request_review_comment": _CHANGED,
    "discussion": f"{_THREAD} created deleted transferred pinned unpinned category_changed "
    "answered unanswered",
    "discussion_comment": _CHANGED,
    "release": f"{_CHANGED} published unpublished prereleased released",
    "branch_protection_rule": _CHANGED,
    "label": _CHANGED,
    "milestone": f"{_CHANGED} opened closed",
    "check_run": "created rerequested completed requested_action",
    "check_suite": "completed",
    "merge_group": "checks_requested",
    "registry_package": "published updated",
    "watch": "started",
    "workflow_run": "requested in_progress completed",
    "deployment": "created",
    "deployment_status": "created",
    **dict.fromkeys(("create", "delete", "fork", "gollum", "page_build", "public", "push"), ""),
    **dict.fromkeys(("image_version", "schedule", "status", "workflow_dispatch"), ""),
    "repository_dispatch": "",
}


def problem(written: str) -> str | None:
    """Why no event is ever `NAME` or `NAME.ACTION`, as written."""
    name, dot, action = written.strip().lower().partition(".")
    if name not in _ACTIONS:
        return f"{written!r} is not an event. Choose among: {', '.join(sorted(_ACTIONS))}."
    actions = _ACTIONS[name].split()
    # Whoever sends a repository_dispatch names its action.
    if dot and action not in actions and name != "repository_dispatch":
        others = f", or with one of: {', '.join(sorted(actions))}" * bool(actions)
        return f"{written!r} is not an event. Write {name} alone{others}."
    return None
