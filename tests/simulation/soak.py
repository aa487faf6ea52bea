"""The long run of `make soak`, and the replay of one seed."""

import logging
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import click

from simulation import kills
from simulation.history import simulate

_BATCH = 100


def _batch(seeds):
    counts, failures = Counter(), []
    for seed in seeds:
        world = simulate(seed)
        counts += world.counts + Counter(histories=1)
        if world.failure:
            failures.append(f"Seed {seed}: {world.failure}")
    return counts, failures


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
@click.option("--kills", "wanted", default=1000, show_default=True, help="Of working processes.")
@click.option("--first", default=0, help="The first seed.")
@click.option("--jobs", default=os.cpu_count(), help="How many cores to use.")
@click.option("--replay", type=int, metavar="SEED", help="Print all that happens in one history.")
def main(histories, wanted, first, jobs, replay):
    logging.disable()
    if replay is not None:
        world = simulate(replay)
        click.echo(f"{world.story()}\n{world.failure or 'The model allows this history.'}")
        sys.exit(bool(world.failure))
    seeds, total, failed = range(first, first + histories), Counter(), 0
    with ProcessPoolExecutor(jobs) as pool:
        shares = [range(first + job, sys.maxsize, jobs) for job in range(jobs)]
        killed = sum(pool.map(_kills, shares, [wanted / jobs] * jobs), Counter())
        click.echo(f"SIGKILL: {_listed(killed) or 'none'}")
        batches = (seeds[at : at + _BATCH] for at in range(0, histories, _BATCH))
        for counts, failures in pool.map(_batch, batches):
            total, failed = total + counts, failed + len(failures)
            for failure in failures:
                click.echo(failure)
            click.echo(f"{total['histories']:,} histories, {failed} failed", err=True)
    click.echo(f"Simulated: {_listed(total) or 'none'}\nFailed: {failed}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
