"""The config's section `cost`: the workload, and the prices."""

from contextlib import suppress
from typing import Annotated, Literal

from msgspec import Meta, field

from stateward._util.extras import needs
from stateward.config import Section

Amount = Annotated[float, Meta(ge=0, le=1e12)]
Runner = Literal["linux", "linux_1_core", "linux_arm64", "windows", "macos", "free"]
EngineName = Literal["sqlite", "git", "artifact", "issues", "s3", "server"]


class Workload(Section, frozen=True):
    """All but `runs` and `month` are for one run. The defaults are only an example."""

    runs: Amount = 30
    """In a month."""
    month: Annotated[int, Meta(ge=1, le=1200)] = 1
    """Which month to price. Storage adds up."""
    jobs: Annotated[float, Meta(ge=1, le=1e6)] = 1
    steps: Amount = 50
    """Plain steps and checkpoints."""
    effects: Amount = 2
    writes: Amount = 3
    """Steps that save facts."""
    step_time: float | str = 10
    step_bytes: Amount = 2000
    """What each of them stores, once compressed."""
    model: str = ""
    input_tokens: Amount = 0
    output_tokens: Amount = 0
    runner: Runner = "linux"
    job_setup: float | str = 20


class ModelPrice(Section, frozen=True):
    """For a million tokens."""

    input: Amount
    output: Amount


class Prices(Section, frozen=True):
    """List prices in US dollars, before any plan's free allowance. S3's are for us-east-1."""

    date: str = "2026-12"
    runner_minute: dict[Runner, Amount] = field(default_factory=dict)
    artifact_gb_month: Amount = 0.25
    s3_gb_month: Amount = 0.023
    s3_thousand_writes: Amount = 0.005
    s3_thousand_reads: Amount = 0.0004
    server_month: Amount = 0
    models: dict[str, ModelPrice] = field(default_factory=dict)

    def minute(self, runner: Runner) -> float:
        return self.runner_minute.get(runner, _MINUTE[runner])

    def tokens(self, model: str, calls: float, read: float, written: float) -> float | None:
        """For all the calls together. None if neither the config nor genai-prices has the model."""
        provider, colon, name = model.partition(":")
        if price := self.models.get(model) or self.models.get(name):
            return (read * price.input + written * price.output) / 1e6
        if not calls:
            return 0
        with needs("cost", "Pricing a model"):
            from genai_prices import Usage, calc_price
        # One call at a time, as some models charge more for a long one.
        usage = Usage(input_tokens=round(read / calls), output_tokens=round(written / calls))
        # `github-copilot` is a provider, and `azure-responses` one of a provider's APIs.
        for whose in (provider, provider.partition("-")[0]) if colon else (None,):
            with suppress(LookupError):
                return (
                    float(calc_price(usage, name or model, provider_id=whose).total_price) * calls
                )
        return None


_MINUTE: dict[Runner, float] = {
    "linux": 0.006,
    "linux_1_core": 0.002,
    "linux_arm64": 0.005,
    "windows": 0.010,
    "macos": 0.062,
    "free": 0,
}


class Limits(Section, frozen=True):
    """GitHub's, for a workflow's own token."""

    requests_per_hour: Amount = 1000
    writes_per_hour: Amount = 500
    artifact_days: Annotated[float, Meta(ge=1, le=400)] = 90


class Settings(Section, frozen=True):
    workload: Workload = field(default_factory=Workload)
    prices: Prices = field(default_factory=Prices)
    limits: Limits = field(default_factory=Limits)
    commit_seconds: dict[EngineName, Amount] = field(default_factory=dict)

    def commit_time(self, engine: EngineName) -> float:
        return self.commit_seconds.get(engine, _COMMIT_SECONDS[engine])


# Guesses for a hosted runner. None was measured there.
_COMMIT_SECONDS: dict[EngineName, float] = {
    "sqlite": 0.002,
    "git": 1.5,
    "artifact": 1.5,
    "issues": 1.0,
    "s3": 0.1,
    "server": 0.02,
}
