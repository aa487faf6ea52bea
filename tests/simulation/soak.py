"""The long run of `make soak`, and the replay of one seed."""

import logging
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import click

from simulation import kills
from simulation.history import simulate
from simulation.programs.trial import try_program

_BATCH = 100


def _histories(seeds):
    counts, failures = Counter(), []
    for seed in seeds:
        world = simulate(seed)
        counts += world.counts + Counter(histories=1)
        if world.failure:
            failures.append(f"Seed {seed}: {world.failure}")
    return counts, failures


def _programs(seeds):
    counts, failures = Counter(), []
    for seed in seeds:
        trial = try_program(seed)
        counts += trial.counts + Counter(programs=1)
        if trial.failure:
            failures.append(f"Program {seed}: {trial.failure}")
            # Threads may run in another order when the seed is tried again.
            failures[-1] += "" if trial.program.awaits else f"\n{trial.story()}"
    return counts, failures


def _in_batches(pool, work, name, seeds):
    """Returns how many failed."""
    total, failed = Counter(), 0
    batches = (seeds[at : at + _BATCH] for at in range(0, len(seeds), _BATCH))
    for counts, failures in pool.map(work, batches):
        total, failed = total + counts, failed + len(failures)
        for failure in failures:
            click.echo(failure)
        click.echo(f"{total[name]:,} {name}, {failed} failed", err=True)
    click.echo(f"{name.title()}: {_listed(total) or 'none'}")
    return failed


def _kills(seeds, wanted):
    counts = Counter()
    for seed in seeds:
        if counts["workers"] >= wanted:
            break
        counts += kills.play(seed) + Counter(runs=1)
    return counts


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


@click.command()
@click.option("--histories", default=100_000, show_default=True)
@click.option("--programs", default=20_000, show_default=True)
@click.option("--kills", "wanted", default=1000, show_default=True, help="Of working processes.")
@click.option("--first", default=0, help="The first seed.")
@click.option("--jobs", default=os.cpu_count(), help="How many cores to use.")
@click.option("--replay", type=int, metavar="SEED", help="Print all that happens in one history.")
@click.option("--program", type=int, metavar="SEED", help="Print one program, and its attempts.")
def main(histories, programs, wanted, first, jobs, replay, program):
    logging.disable()
    if program is not None:
        trial = try_program(program)
        click.echo(f"{trial.story()}\n{trial.failure or 'The oracle allows this.'}")
        sys.exit(bool(trial.failure))
    if replay is not None:
        world = simulate(replay)
        click.echo(f"{world.story()}\n{world.failure or 'The model allows this history.'}")
        sys.exit(bool(world.failure))
    with ProcessPoolExecutor(jobs) as pool:
        shares = [range(first + job, sys.maxsize, jobs) for job in range(jobs)]
        killed = sum(pool.map(_kills, shares, [wanted / jobs] * jobs), Counter())
        click.echo(f"SIGKILL: {_listed(killed) or 'none'}")
        failed = _in_batches(pool, _programs, "programs", range(first, first + programs))
        failed += _in_batches(pool, _histories, "histories", range(first, first + histories))
    click.echo(f"Failed: {failed}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
