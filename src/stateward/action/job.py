"""The step's inputs, and what follows from them in every mode."""

import os
import re
import sysconfig
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from msgspec import Meta

from stateward import config
from stateward._util.clock import seconds
from stateward.engine import Engine
from stateward.errors import InvalidInputError
from stateward.github import runtime
from stateward.proposals.journals import store_mark
from stateward.runs.jobs import MATRIX
from stateward.runs.origins import FIXED
from stateward.stores.artifact.scope import digest
from stateward.stores.visibility import require_key_if_public


class Inputs(config.Section, frozen=True):
    mode: Literal["run", "apply", "upkeep", "gh-aw", "install"] = "run"
    run: str = ""
    series: str = ""
    run_id: str = ""
    name: str = ""
    matrix: str = ""
    deadline: str = ""
    read_only: bool | None = None
    store: str = ""
    max_continuations: Annotated[int, Meta(ge=0)] = 10
    kinds: str = ""
    cache_state: bool = False
    working_directory: str = ""
    token: str = ""


class WorkflowJob:
    """Making one sets up this process's environment, which the command inherits."""

    def __init__(self, inputs: Inputs) -> None:
        if inputs.series and inputs.run_id:
            raise InvalidInputError("Give the action either `series` or `run-id`, not both.")
        seconds(inputs.deadline or 0, "deadline")
        try:
            os.chdir(inputs.working_directory or ".")
        except OSError as error:
            raise InvalidInputError(
                f"working-directory: cannot enter {error.filename}: {error.strerror}."
            ) from error
        self.inputs = inputs
        self.number = os.environ.get("GITHUB_RUN_ID", "")
        self.folder = Path(os.environ.get("RUNNER_TEMP") or config.cache_folder(), "stateward")
        self.folder.mkdir(0o700, exist_ok=True)
        if inputs.token and not os.environ.get("GITHUB_TOKEN"):
            os.environ["GITHUB_TOKEN"] = inputs.token
        if inputs.name:
            os.environ.setdefault("STATEWARD_JOB", inputs.name)
        if inputs.matrix not in ("", "null", "{}"):
            os.environ[MATRIX] = digest(inputs.matrix)
        takes_input = any("inputs.run-id" in text for text in self._written_ids)
        os.environ[FIXED] = "" if takes_input else inputs.run_id
        os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])

    @cached_property
    def store(self) -> str:
        return self.inputs.store or _store()

    @classmethod
    def from_environment(cls) -> Self:
        given = {
            name: os.environ.get(f"INPUT_{name.upper().replace('_', '-')}", "").strip()
            for name in Inputs.__struct_fields__
        }
        return cls(config.section({k: v for k, v in given.items() if v}, Inputs, "The inputs"))

    @property
    def on_artifacts(self) -> bool:
        return self.store.lower().startswith("artifact:")

    @property
    def read_only(self) -> bool:
        """Every job of a run can write its artifacts, so proposing to that store guards nothing."""
        asked = self.inputs.read_only
        return not self.on_artifacts if asked is None else asked

    @property
    def was_dispatched(self) -> bool:
        return os.environ.get("GITHUB_EVENT_NAME") == "workflow_dispatch"

    @property
    def continued(self) -> str:
        """The run that the dispatch of this workflow run names."""
        given = runtime.event().get("inputs")
        named = given.get("run-id") if isinstance(given, dict) else None
        return str(named or "").strip()

    @property
    def computes_run_id(self) -> bool:
        """Whether the input `run-id` may come from an expression, and so differ in a restart."""
        return bool(self.inputs.run_id) and self.inputs.run_id not in self._written_ids

    @cached_property
    def _written_ids(self) -> list[str]:
        """What follows each `run-id:` in the workflow's file, if that is checked out."""
        with suppress(OSError):
            file = runtime.workspace() / ".github" / "workflows" / runtime.workflow_file()
            found = re.findall(r"run-id:[ \t]*(.*)", file.read_text("utf-8", "replace"))
            return [text.partition(" #")[0].strip().strip("'\"") for text in found]
        return []

    @property
    def default_run(self) -> str:
        return self.continued or f"gh-{self.number}"

    @property
    def series(self) -> str:
        """Each job of a matrix has its own, or they would take over each other's run."""
        return self.inputs.series and "-".join(filter(None, (self.inputs.series, self.inputs.name)))

    @property
    def label(self) -> str:
        """Names the journal and the cache entry of this line of work, legally."""
        inputs = self.inputs
        text = "-".join(filter(None, (inputs.series or inputs.run_id, inputs.name))) or "default"
        legal = re.sub(r"[^a-z0-9_-]+", "_", text.lower())[:28]
        return legal if legal == text else f"{legal}_{digest(text)}"

    @property
    def journal_name(self) -> str:
        """It names the store too. In another one, proposals that were applied would look new."""
        return f"{self.label}-{store_mark(self.store, config.load().namespace())}"

    def environment(self) -> dict[str, str]:
        """For what the step starts. The runtime token would let it write artifacts and caches."""
        withheld = ["INPUT_", "STATEWARD_RUN", "STATEWARD_SERIES", "STATEWARD_PROPOSALS"]
        if not self.on_artifacts:
            withheld += ["ACTIONS_RUNTIME_", "ACTIONS_RESULTS_", "ACTIONS_CACHE_"]
        kept = {k: v for k, v in os.environ.items() if not k.startswith(tuple(withheld))}
        if os.name == "nt":  # The runner reads UTF-8, and Python would write a legacy code page.
            kept.setdefault("PYTHONIOENCODING", "utf-8")
        return kept | {"STATEWARD_STORE": self.store}

    def open(self, proposals: Path | str = "") -> Engine:
        if (proposals or self.inputs.cache_state) and not (settings := config.load()).keys():
            # Both are uploaded to this repository, wherever the store is.
            require_key_if_public("artifact:", settings)
        return Engine(self.store, proposals=proposals)


def _store() -> str:
    """The usual default, a file, would vanish with the runner."""
    url = os.environ.get("STATEWARD_STORE", "").strip() or config.load().named_store()
    return runtime.own_store() if url in ("", "git+origin") else url
