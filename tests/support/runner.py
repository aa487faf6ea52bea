"""Runs a step of the action as GitHub's runner does: under Node, with a fake job's environment."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from support.tools import ROOT, program

METADATA = yaml.safe_load((ROOT / "action.yml").read_text())


class Step:
    """Steps that are given one `home` share a runner."""

    def __init__(self, job, store, *, env=None, event=None, home=None, **inputs):
        self.home = home or Path(tempfile.mkdtemp(dir=".")).resolve()
        self.files = Path(tempfile.mkdtemp(dir=self.home))
        (self.files / "event").write_text(json.dumps(event or {}))
        inputs = {name.replace("_", "-"): value for name, value in inputs.items()}
        assert inputs.keys() <= METADATA["inputs"].keys()
        given = {name: spec.get("default", "") for name, spec in METADATA["inputs"].items()}
        given |= {"token": job.environment["GITHUB_TOKEN"], "python": sys.executable}
        given |= {"matrix": "null", "store": store, **inputs}
        self.environment = {
            **os.environ,
            **job.environment,
            **{f"INPUT_{name.upper()}": str(value) for name, value in given.items()},
            "RUNNER_TEMP": str(self.home),
            "XDG_CACHE_HOME": str(self.home / "cache"),
            "GITHUB_EVENT_PATH": str(self.files / "event"),
            "GITHUB_OUTPUT": str(self.files / "outputs"),
            "GITHUB_PATH": str(self.files / "path"),
            "GITHUB_STEP_SUMMARY": str(self.files / "summary"),
            **{name: str(value) for name, value in (env or {}).items()},
        }
        del self.environment["GITHUB_TOKEN"]

    def start(self, phase="main"):
        with (self.files / "log").open("ab") as log:
            command = [program("node"), ROOT / METADATA["runs"][phase]]
            self.process = subprocess.Popen(command, env=self.environment, stdout=log, stderr=log)
        return self

    def wait(self, status=0):
        assert self.process.wait(280) == status, self.log
        return self

    def run(self, status=0):
        return self.start().wait(status)

    def post(self, status=0):
        return self.start("post").wait(status)

    @property
    def log(self):
        return (self.files / "log").read_text()

    @property
    def summary(self):
        return (self.files / "summary").read_text()

    @property
    def outputs(self):
        found = re.findall(
            r"(?s)([\w-]+)<<(\w+)\n(.*?)\n\2\n", (self.files / "outputs").read_text()
        )
        assert {name for name, _, _ in found} <= METADATA["outputs"].keys()
        return {name: value for name, _, value in found}
