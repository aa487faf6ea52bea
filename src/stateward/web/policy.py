"""The policy editor."""

from hashlib import sha256

from flask import Blueprint, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from stateward.errors import InvalidInputError, StatewardError
from stateward.log.records import Event, Record
from stateward.values import dumps
from stateward.web.preview import Preview, preview
from stateward.web.site import Notice, http_status, site

pages = Blueprint("policy", __name__)


@pages.get("/policy")
def index() -> str:
    split, problem = site().policy_file.split(), ""
    try:
        site().policy_file.draft(split.section)
    except InvalidInputError as error:
        problem = f"No fact is read or written until this is mended. {error}"
    return _editor(split.section, split.version, problem=problem)


@pages.post("/policy")
def submit() -> ResponseReturnValue:
    file, text, version = site().policy_file, request.form["text"], request.form["version"]
    try:
        if request.form.get("action") != "save":
            found = preview(site().engine.gate, file.draft(text).written, site().caller)
            return _editor(text, version, found=found)
        file.save(text, version, _record)
    except StatewardError as error:
        return _editor(text, version, problem=str(error)), http_status(error)
    site().notices.append(Notice(f"Saved {file.path}. Workflows follow it once you commit it."))
    return redirect(url_for(".index"), 303)


def _record(data: bytes) -> None:
    gate, saved = site().engine.gate, {"by": site().by, "sha256": sha256(data).hexdigest()}
    gate.audit([Record(Event("policy_saved", dumps(saved)))])


def _editor(text: str, version: str, *, problem: str = "", found: Preview | None = None) -> str:
    file = site().policy_file
    return render_template(
        "policy.html",
        path=str(file.path),
        first_line=file.split().first_line,
        text=text,
        version=version,
        problem=problem,
        preview=found,
    )
