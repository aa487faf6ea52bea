"""What a step shows: its outputs, its annotations and its summary."""

import os

from stateward._util.redact import redact
from stateward.action.job import WorkflowJob
from stateward.audit import layout, markdown, reports
from stateward.engine import Engine
from stateward.github import runtime
from stateward.memory.client import default_caller
from stateward.memory.index import RunRow
from stateward.proposals.apply import Report
from stateward.stores.visibility import would_publish

CONTINUED = ("deadline", "proposed")
"""The pauses that need nothing but another job."""


def set_outputs(engine: Engine, name: str, row: RunRow | None, resumed: bool) -> None:
    paused = bool(row and row.state.status == "paused")
    runtime.set_output("run-id", row.name if row else name)
    runtime.set_output("resumed", resumed)
    runtime.set_output("paused", paused)
    runtime.set_output("reason", row.state.reason if row and paused else "")
    runtime.set_output("head", str(engine.main.head()))


def announce_store(job: WorkflowJob, engine: Engine) -> None:
    engine.gate.catch_up()
    if not engine.main.head().position:
        runtime.annotate("notice", "The store is empty.", title="Stateward")
    hosted = os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted"
    if hosted and job.store.lower().startswith("sqlite:"):
        runtime.warn("The store is a file, which is lost with this runner. Use `engine: git`.")


def announce_pause(row: RunRow) -> None:
    state = row.state
    if state.reason in CONTINUED:
        runtime.annotate("notice", redact(state.message), title="Paused")
    else:
        runtime.annotate("warning", redact(f"{state.message}\n{state.remedy}"), title="Paused")


def _is_private(engine: Engine) -> bool:
    """Whoever can read the repository can read a summary, and may have no access to the store."""
    return engine.log.sealed or would_publish("artifact:", engine.config)


def of_run(engine: Engine, row: RunRow) -> str:
    if not _is_private(engine):
        found = reports.run_report(engine, row.name, default_caller(), limit=reports.PAGE)
        return markdown.markdown(layout.blocks(found))
    state = row.state
    steps = engine.runs.standing(row).steps
    cells = (row.name, f"{state.status} {state.reason}".strip(), str(steps))
    lines = [
        "### Stateward",
        "",
        "| Run | Status | Steps |",
        "|---|---|---|",
        f"| {' | '.join(map(runtime.cell, cells))} |",
        "",
        "The state is private. `stateward audit` shows the rest to whoever can read the store.",
    ]
    return redact("\n".join(lines)) + "\n"


def of_application(engine: Engine, name: str, outcome: Report, staged: bool) -> str:
    file = runtime.code(os.path.basename(name))
    counts = (
        len(outcome.facts),
        sum(run.records for run in outcome.runs),
        sum(len(run.effects) for run in outcome.runs),
        len(outcome.refused),
    )
    lines = [
        f"### Stateward: {'staged' if staged else 'applied'} {file}",
        "",
        "| Facts | Records of runs | Effects | Refusals | Store's head |",
        "|---|---|---|---|---|",
        f"| {' | '.join(map(str, counts))} | {runtime.cell(outcome.head)} |",
        "",
    ]
    if not _is_private(engine):
        lines += [f"- Refused: {runtime.code(why)}" for why in outcome.refused]
        lines += [f"- Warning: {runtime.code(warning)}" for warning in outcome.warnings]
        lines += [f"- Fact {runtime.code(key)}" for key in dict.fromkeys(outcome.facts)]
    return redact("\n".join(lines)) + "\n"


def of_no_run(engine: Engine) -> str:
    return f"### Stateward\n\nNo run was opened. The store's head is `{engine.main.head()}`.\n"
