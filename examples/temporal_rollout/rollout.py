"""A rollout that takes days. Temporal keeps the schedule; each day's work is a Stateward run.

    temporal server start-dev --db-filename temporal.db
    python rollout.py v2 --pause 10    # kill it at any moment, then type the same again

Temporal retries an activity from its beginning. The Stateward run inside it goes on from its last
finished step, and does not announce a region twice. `ledger.txt` stands for the outside world.
"""

import argparse
import asyncio
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy, WorkflowIDReusePolicy
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

import stateward

REGIONS = ["canary", "europe", "world"]
LEDGER = Path("ledger.txt")


def plan(release, region):
    return f"{release} is live in {region}"


def announce(line, *, idempotency_key):
    with LEDGER.open("a", encoding="utf-8") as ledger:
        ledger.write(f"{idempotency_key} {line}\n")


def was_announced(line, *, idempotency_key):
    return LEDGER.exists() and idempotency_key in LEDGER.read_text(encoding="utf-8")


def one_day(release, region):
    # The run's id comes from the work, so that every retry of the activity finds the same run.
    with stateward.open() as state, state.run(f"rollout-{release}-{region}") as run:
        line = run.step("plan", plan, release, region)
        run.effect("announce", announce, line, probe=was_announced)
        return line


@activity.defn
async def roll_out(release: str, region: str) -> str:
    work = asyncio.create_task(asyncio.to_thread(one_day, release, region))
    while not work.done():
        activity.heartbeat()
        await asyncio.wait([work], timeout=1)
    return work.result()


@workflow.defn
class Rollout:
    @workflow.run
    async def run(self, release: str, pause: float) -> list[str]:
        lines = []
        for region in REGIONS:
            if lines:
                await workflow.sleep(pause)
            # A paused run fails its activity, which Temporal retries until someone has approved.
            line = await workflow.execute_activity(
                roll_out,
                args=[release, region],
                start_to_close_timeout=timedelta(hours=6),
                heartbeat_timeout=timedelta(seconds=5),
                retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=10)),
            )
            lines.append(line)
        return lines


async def main(release, pause):
    client = await Client.connect(
        **{"target_host": "localhost:7233"} | ClientConfig.load_client_connect_config()
    )
    name = f"rollout-{release}"
    async with Worker(
        client,
        task_queue=name,
        workflows=[Rollout],
        activities=[roll_out],
        workflow_runner=UnsandboxedWorkflowRunner(),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
    ):
        with suppress(WorkflowAlreadyStartedError):
            await client.start_workflow(
                Rollout.run,
                args=[release, pause],
                id=name,
                task_queue=name,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            )
        print(*await client.get_workflow_handle(name).result(), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Rolls a release out, one region a day.")
    parser.add_argument("release")
    parser.add_argument("--pause", type=float, default=86400, help="seconds between regions")
    asyncio.run(main(**vars(parser.parse_args())))
