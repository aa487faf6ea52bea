"""A month's cost, from recorded runs and stated assumptions, and the report of it."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from stateward import config
from stateward._util.clock import seconds
from stateward._util.wording import count
from stateward.audit.cost.engines import Estimate, JobLoad, Month
from stateward.audit.cost.recorded import Recorded, measure
from stateward.audit.cost.settings import Prices, Settings, Workload
from stateward.audit.layout import Block, Heading, Table, Text, duration
from stateward.engine import Engine
from stateward.errors import InvalidInputError, StateNotFoundError

_INTERVALS = (0, 10, 60, 300, 600, 3600)


class ModelCost(Struct):
    model: str
    input_tokens: float
    output_tokens: float
    usd: float | None
    """None if its price is unknown."""


class Trade(Struct):
    """What one `checkpoint_interval` saves in commits, and risks in a crash."""

    interval_seconds: float
    commits_per_run: float
    lost_seconds: float
    worst_lost_seconds: float
    lost_usd: float


class Forecast(Struct, kw_only=True):
    schema: int = 1
    prices_date: str
    recorded_runs: int
    workload: Workload
    origins: dict[str, str]
    """For each field of the workload: `stated`, `recorded` or `default`."""
    interval_seconds: float
    engines: list[Estimate]
    models: list[ModelCost]
    intervals: list[Trade]
    notes: list[str]


def forecast(
    engine: Engine,
    stated: Mapping[str, Any],
    *,
    series: str = "",
    interval: float | None = None,
    from_runs: bool = True,
) -> Forecast:
    """What is `stated` outranks the config, which outranks the runs."""
    settings = config.section(engine.config.cost, Settings, "cost")
    stated = {**_written(engine.config.cost, settings.workload), **stated}
    recorded = measure(engine, series) if from_runs else None
    if series and not recorded:
        raise StateNotFoundError(f"The series {series!r} has no run in the last 30 days.")
    measured = recorded.workload if recorded else {}
    load = config.section({**measured, **stated}, Workload, "cost")
    times = {name: seconds(getattr(load, name), name) for name in ("step_time", "job_setup")}
    settings = replace(settings, workload=(load := replace(load, **times)))
    interval = engine.config.checkpoint_interval() if interval is None else interval
    notes: list[str] = []
    models = [_priced(use, settings.prices, notes) for use in _tokens(load, recorded, stated)]
    model_usd = sum(model.usd or 0 for model in models)
    is_measured = not stated.keys() & {"steps", "step_bytes"}
    month = Month(settings, interval, engine.config.state.retention_steps)
    estimates = month.estimates(recorded.more_on_disk if recorded and is_measured else 0)
    return Forecast(
        prices_date=settings.prices.date,
        recorded_runs=recorded.sampled if recorded else 0,
        workload=load,
        origins={
            name: "stated" if name in stated else "recorded" if name in measured else "default"
            for name in Workload.__struct_fields__
        },
        interval_seconds=interval,
        engines=[replace(each, total_usd=each.total_usd + model_usd) for each in estimates],
        models=models,
        intervals=_trades(settings, interval, model_usd),
        notes=list(dict.fromkeys(notes)),
    )


def _written(section: Any, load: Workload) -> dict[str, Any]:
    """The fields that the config spells out, also where it gives them their defaults."""

    def tidy(raw: Any) -> dict[str, Any]:
        pairs = (raw or {}).items()
        return {key.strip().lower().replace("-", "_"): v for key, v in pairs if v is not None}

    return {name: getattr(load, name) for name in tidy(tidy(section).get("workload"))}


def _tokens(
    load: Workload, recorded: Recorded | None, stated: Mapping[str, Any]
) -> Iterator[tuple[ModelCost, float]]:
    """Each model's tokens in a month, and the calls that they are spread over."""
    if stated.keys() & {"input_tokens", "output_tokens"}:
        if not load.model:
            raise InvalidInputError("Tokens need a model to price them: add --model.")
        tokens = load.input_tokens * load.runs, load.output_tokens * load.runs
        yield ModelCost(load.model, *tokens, None), max(1, load.steps) * load.runs
    elif recorded and recorded.models:
        scale = load.runs / recorded.sampled
        for use in recorded.models:
            tokens = use.input_tokens * scale, use.output_tokens * scale
            yield ModelCost(load.model or use.model, *tokens, None), use.calls * scale
    elif load.model:
        raise InvalidInputError("No run has recorded tokens: add --input-tokens, --output-tokens.")


def _priced(use: tuple[ModelCost, float], prices: Prices, notes: list[str]) -> ModelCost:
    cost, calls = use
    try:
        usd = prices.tokens(cost.model, calls, cost.input_tokens, cost.output_tokens)
    except InvalidInputError as error:
        notes.append(f"The totals leave out tokens. {error}")
        return cost
    if usd is None:
        notes.append(
            f"The totals leave out {cost.model!r}, whose price is unknown. Set it under "
            "cost: prices: models: in the config."
        )
    return replace(cost, usd=usd)


def _trades(settings: Settings, chosen: float, model_usd: float) -> list[Trade]:
    load, trades = settings.workload, []
    job = JobLoad.of(load)
    working = job.seconds * load.jobs * load.runs
    per_second = settings.prices.minute(load.runner) / 60 + (model_usd / working if working else 0)
    for interval in sorted({*_INTERVALS, chosen}):
        lost, worst = job.lost(interval)
        commits = job.commits(interval) * load.jobs
        trades.append(Trade(interval, commits, lost, worst, lost * per_second))
    return trades


def blocks(month: Forecast) -> list[Block]:
    basis = f"from {count(month.recorded_runs, 'recorded run')}" if month.recorded_runs else ""
    found: list[Block] = [
        Heading(f"Estimated cost of a month, {basis or 'from assumptions'}", top=True),
        Text(f"US dollars at the prices of {month.prices_date}, before any free allowance."),
        _engines(month),
        *(Text(f"{e.engine}: {text}", "warning") for e in month.engines for text in e.warnings),
        *(Text(note, "warning") for note in month.notes),
    ]
    if month.models:
        rows = [
            (m.model, f"{m.input_tokens:,.0f}", f"{m.output_tokens:,.0f}", _usd(m.usd))
            for m in month.models
        ]
        columns = ("model", "input tokens", "output tokens", "cost")
        found += [Heading("Tokens, which are in each total"), Table(columns, [*rows])]
    assumed = [
        (name, f"{value:,.10g}" if isinstance(value, int | float) else value, month.origins[name])
        for name, value in msgspec.structs.asdict(month.workload).items()
        if month.origins[name] != "default" or value
    ]
    return [
        *found,
        Heading("checkpoint_interval, against the work lost when a runner dies"),
        _intervals(month),
        Heading("Workload (times in seconds)"),
        Table(("name", "value", "from"), [*assumed]),
    ]


def _engines(month: Forecast) -> Table:
    columns = ("engine", "stored", "requests", "github/hour", "minutes", "store", "runner", "total")
    rows = [
        (
            e.engine,
            _size(e.stored_bytes),
            f"{e.requests:,.0f}",
            f"{e.github_requests_per_hour:,.0f}",
            f"{e.runner_minutes:,.0f}",
            *map(_usd, (e.store_usd, e.runner_usd, e.total_usd)),
        )
        for e in month.engines
    ]
    return Table(columns, [*rows])


def _intervals(month: Forecast) -> Table:
    rows = [
        (
            (duration(t.interval_seconds) if t.interval_seconds else "unset")
            + " (used above)" * (t.interval_seconds == month.interval_seconds),
            f"{t.commits_per_run:,.0f}",
            duration(t.lost_seconds),
            duration(t.worst_lost_seconds),
            _usd(t.lost_usd),
        )
        for t in month.intervals
    ]
    return Table(("interval", "commits a run", "lost", "at worst", "cost of a crash"), [*rows])


def _usd(amount: float | None) -> str:
    return "unknown" if amount is None else "<$0.01" if 0 < amount < 0.005 else f"${amount:,.2f}"


def _size(size: float) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:,.1f} {unit}"
    return f"{size / 1e3:,.0f} kB"
