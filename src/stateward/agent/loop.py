"""The loop: perceive, reason, act, observe.

It keeps no state of its own. A resumed run goes round it again from the start, and every call
that had finished returns its recorded result.
"""

from collections import Counter
from typing import Any

from stateward._util.wording import count
from stateward.agent.conversation import Conversation
from stateward.agent.job import Job
from stateward.agent.text import as_json
from stateward.agent.tools.base import Tool
from stateward.agent.tools.toolbox import Toolbox
from stateward.runs.transcript import Message

# By why a reply stopped. Arguments that were cut off can still parse, and mean something else.
_UNFINISHED = {
    "length": "Your reply was cut off at the limit of tokens, and none of it was done. Be briefer.",
    "content_filter": "Your reply was refused by the provider's filter, and none of it was done.",
    "error": "Your reply broke off with the provider's error, and none of it was done.",
}


class Loop:
    def __init__(self, job: Job, tools: list[Tool]) -> None:
        self._job, self._task = job, job.task
        self._toolbox = Toolbox(job, tools)
        self._repeats: Counter[tuple[str, ...]] = Counter()
        self._stuck_on = ""
        self._conversation = Conversation(
            job.run,
            job.model,
            [tool.definition for tool in tools],
            job.task.summarize_after,
            admit=self._admit,
            charge=job.spending.charge,
        )

    def run(self, opening: list[Message]) -> Any:
        """Returns the result of the task's final tool or, with none, the model's last words."""
        news, final = opening, self._toolbox.final
        while True:
            turn = self._conversation.ask(news)
            text, calls = turn.reply["text"].strip(), turn.reply["calls"]
            refusal = _UNFINISHED.get(turn.stop, "")
            if not calls:
                if text and not refusal and not final:
                    return text
                advice = f"Finish by calling `{final}`." if final else "Your reply was empty."
                news = [{"role": "user", "text": refusal or advice}]
                self._count(f"gave the same useless reply (it stopped with `{turn.stop}`)", text)
                continue
            news = []
            for call in calls:
                seen = self._toolbox.call(call, refusal)
                if seen.answer is not None:
                    return seen.answer
                # The result counts too: running the tests again after an edit is progress.
                what = f"made the same call to `{call['name']}`, with the same result,"
                self._count(what, as_json(sorted(call["arguments"].items())), seen.text)
                news.append(
                    {"role": "tool", "id": call["id"], "name": call["name"], "text": seen.text}
                )

    def _count(self, what: str, *details: str) -> None:
        self._repeats[same := (what, *details)] += 1
        if self._repeats[same] >= self._task.max_repeats:
            self._stuck_on = what

    def _admit(self, tokens: int) -> None:
        """Comes only before a new call, so no limit stops a replay of what was paid for."""
        task, pause, spent = self._task, self._job.run.pause, self._conversation.spent
        if (turns := self._conversation.turns) >= task.max_steps:
            why = f"it has taken {count(turns, 'turn')}. Raise max_steps (--max-steps)."
            raise pause(why, reason="max_steps")
        if spent + tokens > task.token_budget:
            why = (
                f"it has spent {spent:,} of {task.token_budget:,} tokens, and its next call needs "
                f"about {tokens:,}. Raise token_budget (--token-budget)."
            )
            raise pause(why, reason="token_budget")
        if self._stuck_on:
            why = (
                f"the model {self._stuck_on} {task.max_repeats} times. "
                "Raise max_repeats (--max-repeats)."
            )
            raise pause(why, reason="repeating")
        if capped := self._job.spending.refusal(tokens):
            raise pause(capped, reason="spending_cap")
