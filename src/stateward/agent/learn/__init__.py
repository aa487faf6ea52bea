"""Learning from a repository's history: a local classifier, and examples for the prompt.

Importing this needs no extra. Training and classifying need `learn`, and load it when called.
"""

from stateward.agent.learn.examples import Example
from stateward.agent.learn.history import Issue, fetch_issues, parse_issues
from stateward.agent.learn.knowledge import (
    learn,
    load_classifier,
    record_correction,
    record_decision,
    similar_examples,
    suggest,
)

__all__ = [
    "Example",
    "Issue",
    "fetch_issues",
    "learn",
    "load_classifier",
    "parse_issues",
    "record_correction",
    "record_decision",
    "similar_examples",
    "suggest",
]
