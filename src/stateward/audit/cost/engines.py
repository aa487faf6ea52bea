"""What one job asks of each store, and what a month of such jobs leaves in it. No I/O.

The constants restate how the log and the stores behave. tests/audit/test_cost.py holds them to it,
by comparing these estimates with what real runs store and request.
"""

import math

from msgspec import Struct

from stateward._util.clock import seconds
from stateward.audit.cost.settings import EngineName, Settings, Workload

HEADER_BYTES = 380
RECORD_BYTES = 270
"""A record's envelope, and its digest in the header."""

_GB = 1e9
_MONTH_HOURS = 730


class JobLoad(Struct, frozen=True):
    """A run's share for one job."""

    seconds: float
    step_seconds: float
    plain: float
    """Records that may wait for the next commit."""
    urgent: float
    """Commits that never wait."""
    record_bytes: float

    @classmethod
    def of(cls, load: Workload) -> "JobLoad":
        units, each = load.steps + load.effects + load.writes, seconds(load.step_time, "step_time")
        size = units * load.step_bytes + records(load) * RECORD_BYTES
        # Three commits open and close an attempt; an effect has one before it and one after.
        urgent = 3 + (2 * load.effects + load.writes) / load.jobs
        return cls(units * each / load.jobs, each, load.steps / load.jobs, urgent, size / load.jobs)

    def batch(self, interval: float) -> float:
        """The first step to finish sets a timer, and those that end before it rings go along."""
        if not interval:
            return 1
        fitting = interval // self.step_seconds + 1 if self.step_seconds else math.inf
        return max(1, min(fitting, self.plain))

    def commits(self, interval: float, burst: float = math.inf, pace: float = 0) -> float:
        """A rationed store takes a `burst` of commits, and then one every `pace` seconds."""
        wanted = self.urgent + self.plain / self.batch(interval)
        allowed = burst + self.seconds / pace + 1 if pace else wanted
        return min(wanted, max(allowed, min(burst, self.plain) + self.urgent))

    def lost(self, interval: float) -> tuple[float, float]:
        """The seconds of work to do again after the runner dies: on average, and at worst."""
        worst = min(interval + self.step_seconds, self.seconds)
        return max(worst - self.batch(interval) * self.step_seconds / 2, worst / 2), worst


def records(load: Workload) -> float:
    """A step that saves a fact writes that, its result, and a copy for the run's own stream."""
    return 3 * load.jobs + load.steps + 2 * load.effects + 3 * load.writes


class Estimate(Struct, kw_only=True):
    """One engine's month."""

    engine: EngineName
    commits: float
    stored_bytes: float
    """At the month's end, with no `gc`."""
    requests: float
    github_requests_per_hour: float = 0
    """In the busiest hour, if the jobs are spread evenly."""
    runner_minutes: float = 0
    store_usd: float = 0
    runner_usd: float = 0
    total_usd: float = 0
    warnings: list[str] = []


class Month:
    def __init__(self, settings: Settings, interval: float, keep: int) -> None:
        self._settings = settings
        self._load = settings.workload
        self._job = JobLoad.of(self._load)
        self._jobs = self._load.runs * self._load.jobs
        self._interval = interval
        self._keep = keep

    def estimates(self, more_on_disk: float) -> list[Estimate]:
        sqlite, server = self._plain("sqlite"), self._plain("server")
        if self._job.batch(self._interval) == 1:  # Several steps make a commit worth compressing.
            sqlite.stored_bytes += more_on_disk * self._load.runs * self._load.month
        server.store_usd = self._settings.prices.server_month
        found = [sqlite, self._git(), self._artifact(), self._issues()]
        found += [self._s3(), server]
        for estimate in found:
            self._add_runner(estimate)
        return found

    def _plain(self, engine: EngineName, burst: float = math.inf, pace: float = 0) -> Estimate:
        """One request for each commit."""
        commits = self._job.commits(self._interval, burst, pace) * self._jobs
        added = commits * HEADER_BYTES + self._job.record_bytes * self._jobs
        return Estimate(
            engine=engine,
            commits=commits,
            stored_bytes=added * self._load.month,
            requests=0 if engine == "sqlite" else commits,
        )

    def _git(self) -> Estimate:
        estimate = self._plain("git")
        if estimate.stored_bytes > _GB:
            estimate.warnings.append("The branch passes 1 GB, and every clone downloads it.")
        return estimate

    def _artifact(self) -> Estimate:
        estimate, job, month = self._plain("artifact", 50, 60), self._job, self._load.month
        uploads, state = job.commits(self._interval, 50, 60), estimate.stored_bytes
        # Each job leaves its last few copies of the whole store, which grows steadily.
        oldest = max(0, month - self._settings.limits.artifact_days / 30)
        copies = self._jobs * (month - oldest) * min(self._keep, uploads)
        estimate.stored_bytes = copies * state * (oldest + month) / (2 * month)
        estimate.store_usd = estimate.stored_bytes / _GB * self._settings.prices.artifact_gb_month
        self._add_github(estimate, 8 + 6 * uploads + 2 * job.seconds / 300, 50 * 6)
        if uploads > 490:
            estimate.warnings.append(f"A job needs {uploads:,.0f} uploads, and stops at 490.")
        if state > 500e6:
            estimate.warnings.append("The state passes this store's limit of 500 MB.")
        return estimate

    def _issues(self) -> Estimate:
        estimate, job = self._plain("issues", 40, 12), self._job
        commits = job.commits(self._interval, 40, 12)
        size = job.record_bytes / commits + HEADER_BYTES
        comments = commits * (1 if size <= 40_000 else 1 + math.ceil(size / 40_000))
        held = comments * self._jobs * self._load.month
        writes = comments + min(comments, 20 + job.seconds / 60)
        estimate.stored_bytes = estimate.stored_bytes * 4 / 3 + held * 500  # Base64, and a note.
        # A job begins by reading every comment, a hundred at a time.
        self._add_github(estimate, 4 + min(held, 2500) / 200 + comments + writes, 40 * 2 + 20)
        if (hourly := self._hourly(writes, 60)) > (most := self._settings.limits.writes_per_hour):
            estimate.warnings.append(f"{hourly:,.0f} writes an hour pass GitHub's {most:,.0f}.")
        if held > 2500:
            estimate.warnings.append(f"{held:,.0f} comments pass an issue's 2,500 without `gc`.")
        return estimate

    def _s3(self) -> Estimate:
        estimate, prices = self._plain("s3"), self._settings.prices
        # Each job tests the bucket's conditional writes, and every 64 kB become a segment.
        segments = min(estimate.commits, estimate.stored_bytes / self._load.month / 64_000)
        writes, reads = estimate.commits + segments + 2 * self._jobs, segments + 4 * self._jobs
        estimate.requests = writes + reads
        estimate.store_usd = (
            estimate.stored_bytes / _GB * prices.s3_gb_month
            + (writes * prices.s3_thousand_writes + reads * prices.s3_thousand_reads) / 1000
        )
        return estimate

    def _add_github(self, estimate: Estimate, each_job: float, burst: float) -> None:
        estimate.requests = each_job * self._jobs
        hourly = estimate.github_requests_per_hour = self._hourly(each_job, burst)
        if hourly > (most := self._settings.limits.requests_per_hour):
            estimate.warnings.append(f"{hourly:,.0f} requests an hour pass GitHub's {most:,.0f}.")

    def _hourly(self, each_job: float, burst: float) -> float:
        """The larger of one job's first hour, and the month's average."""
        first = min(each_job, burst + each_job * 3600 / max(self._job.seconds, 1))
        return max(first if self._jobs else 0, each_job * self._jobs / _MONTH_HOURS)

    def _add_runner(self, estimate: Estimate) -> None:
        if not self._jobs:
            estimate.total_usd = estimate.store_usd
            return
        saving = estimate.commits / self._jobs * self._settings.commit_time(estimate.engine)
        busy = seconds(self._load.job_setup, "job_setup") + self._job.seconds + saving
        estimate.runner_minutes = math.ceil(busy / 60) * self._jobs  # GitHub rounds each job up.
        price = self._settings.prices.minute(self._load.runner)
        estimate.runner_usd = estimate.runner_minutes * price
        estimate.total_usd = estimate.store_usd + estimate.runner_usd
