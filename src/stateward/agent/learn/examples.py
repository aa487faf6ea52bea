"""Past decisions, and the choice of those that are worth showing to a model."""

from collections import Counter
from collections.abc import Collection, Iterable
from math import log, sqrt
from typing import Self

import msgspec

from stateward._util.redact import redact
from stateward.agent.learn.history import Issue
from stateward.agent.learn.text import prose, tidy, with_pairs, words

# A correction shows where the model goes wrong, so it beats a somewhat closer plain example.
_CORRECTION_BOOST = 2.0
# Each example shown makes the next with the same labels worth this much, for the sake of contrast.
_REPEAT_DISCOUNT = 0.7


class Example(msgspec.Struct, frozen=True, omit_defaults=True):
    """Its title and excerpt were written by whoever opened the issue: they are untrusted."""

    number: int
    title: str
    excerpt: str
    labels: list[str]
    corrected_from: str | None = None  # the agent's label, which a maintainer replaced

    @classmethod
    def of(cls, issue: Issue, corrected_from: str | None = None) -> Self:
        title, excerpt = redact(tidy(issue.title)), redact(_gist(issue.body))
        return cls(issue.number, title[:150], excerpt[:240], list(issue.labels), corrected_from)


def _gist(body: str) -> str:
    """The prose, without the headings and check boxes that every issue from a form has."""
    lines = (line.strip() for line in prose(tidy(body)).split("\n"))
    return " ".join(line for line in lines if line and not line.startswith(("#", "- [")))[:4000]


def pick_examples(
    issue: Issue, examples: Iterable[Example], count: int = 4, among: Collection[str] | None = None
) -> list[Example]:
    """Up to `count` examples that share words with the issue, the most useful first."""
    pool = [example for example in _limited(examples, among) if example.number != issue.number]
    terms = [_terms(example) for example in pool]
    frequency = Counter(term for each in terms for term in each)
    weight = {term: log((len(pool) + 1) / n) ** 2 for term, n in frequency.items()}
    wanted = _terms(Example.of(issue))
    worth = {
        row: sum(weight[term] for term in sorted(each & wanted))
        / sqrt(sum(weight[term] for term in sorted(each)))
        * (_CORRECTION_BOOST if pool[row].corrected_from else 1)
        for row, each in enumerate(terms)
        if each & wanted
    }
    picked: list[Example] = []
    while worth and len(picked) < count:
        best = pool[max(worth, key=worth.__getitem__)]
        picked.append(best)
        worth = {
            row: value * (_REPEAT_DISCOUNT if pool[row].labels == best.labels else 1)
            for row, value in worth.items()
            if (pool[row].title, pool[row].labels) != (best.title, best.labels)
        }
    return picked


def _limited(examples: Iterable[Example], among: Collection[str] | None) -> Iterable[Example]:
    wanted = {name.casefold() for name in among or ()}
    for example in examples:
        labels = [name for name in example.labels if among is None or name.casefold() in wanted]
        if labels:
            yield msgspec.structs.replace(example, labels=labels)


def _terms(example: Example) -> set[str]:
    return {*with_pairs(words(example.title)), *words(example.excerpt)}
