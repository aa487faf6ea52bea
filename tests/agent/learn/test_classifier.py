import random
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from support.issues import CHINESE, CHINESE_PARTS, PARTS, history

from stateward.agent.learn import Issue, training
from stateward.agent.learn.classifier import Classifier
from stateward.agent.learn.features import Features
from stateward.agent.learn.training import train
from stateward.errors import InvalidInputError, StateIntegrityError

NEW = history(30, seed=1)


def answers(classifier, issues=NEW, **options):
    return [(p.label, p.sure) for p in classifier.classify(issues, **options)]


def labels(classifier, issues=NEW, **options):
    return [label for label, _ in answers(classifier, issues, **options)]


def truth(issues=NEW):
    return [issue.labels[0] for issue in issues]


def test_learns_and_is_sure_of_clear_cases():
    classifier = train([*history(), Issue(999, "Nobody labelled this")])
    assert labels(classifier) == truth()
    assert sum(sure for _, sure in answers(classifier)) >= 25


def test_ignores_the_labels_numbers_and_order_of_what_it_is_given():
    classifier = train(history())
    assert train(reversed(history())) == classifier
    disguised = [replace(issue, number=5, labels=("bug",)) for issue in NEW]
    assert answers(classifier, disguised) == answers(classifier)
    assert classifier.classify(NEW[3:4]) == classifier.classify(NEW)[3:4]


def test_learns_chinese_text_and_labels():
    new = history(30, CHINESE, CHINESE_PARTS, seed=1)
    classifier = train(history(90, CHINESE, CHINESE_PARTS))
    assert labels(classifier, new) == truth(new)
    assert sum(sure for _, sure in answers(classifier, new)) >= 25


def test_learns_a_choice_in_an_issue_form():
    def filed(issues, rng):
        for issue in issues:
            kind = rng.choice(["red", "green"])
            yield replace(issue, body=f"### Team\r\n\r\n{kind}\r\n\r\n{issue.body}", labels=(kind,))

    new = list(filed(NEW, random.Random(1)))
    assert labels(train(filed(history(), random.Random(0))), new) == truth(new)


def test_labels_that_go_together_cast_no_doubt_on_each_other():
    def area(issue):
        return "area: ui" if any(part in issue.title for part in PARTS[:4]) else "area: core"

    classifier = train(replace(i, labels=(*i.labels, area(i), "triaged")) for i in history(150))
    assert sorted(classifier.labels) == ["area: core", "area: ui", "bug", "feature", "question"]
    kinds = ["BUG", "feature", "question"]
    assert labels(classifier, among=kinds) == truth()
    assert sum(sure for _, sure in answers(classifier, among=kinds)) >= 20
    assert labels(classifier, among=["area: ui", "area: core"]) == [area(i) for i in NEW]
    assert classifier.classify(NEW, among=["unheard of"]) == []


def test_the_best_of_the_allowed_labels_is_not_sure_when_another_fits():
    bugs = [issue for issue in NEW if issue.labels == ("bug",)]
    assert not any(s for _, s in answers(train(history()), bugs, among=["feature", "question"]))


def test_a_rare_label_is_learned_but_never_sure():
    rare = [Issue(200 + n, f"Typo in chapter {n} of the manual", "", ("docs",)) for n in range(3)]
    new = Issue(1, "Typo in chapter 9 of the manual")
    assert answers(train([*history(), *rare]), [new]) == [("docs", False)]


@pytest.mark.parametrize("copies", [1, 3])
def test_random_labels_are_never_sure_even_when_issues_repeat(copies):
    rng = random.Random(0)
    noise = [replace(i, body=f"{rng.random()}", labels=(rng.choice("abc"),)) for i in history()]
    classifier = train(replace(i, number=i.number + 100 * n) for i in noise for n in range(copies))
    assert classifier.quality.accuracy < 0.5
    assert not any(p.sure or p.confidence > 0.6 for p in classifier.classify(NEW))


def test_text_unlike_the_history_is_never_sure():
    odd = [Issue(1, ""), Issue(2, "???"), Issue(3, "请问怎么配置？"), Issue(4, "Wie geht das?")]
    assert not any(sure for _, sure in answers(train(history()), odd))


def test_held_out_scores_equal_those_of_training_without_the_issue():
    issues = history(30)
    features = Features.fit(issues, 500)
    matrix = features.matrix(features.read(issues))
    target = np.array([[i.labels == (name,) for name in set(truth())] for i in issues])
    fit = training._fit(matrix, target, [[0, 1, 2], *([row] for row in range(3, 30))])
    without = training._fit(matrix[3:], target[3:], [])
    assert np.allclose(fit.held_out[:3], matrix[:3] @ without.weights)


@pytest.mark.parametrize("issues", [[], [Issue(1, "a")], history()[::3]])
def test_needs_two_labels(issues):
    with pytest.raises(InvalidInputError, match="two labels"):
        train(issues)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.text(), st.text()), min_size=2, max_size=5))
def test_any_short_history_gives_an_answer_that_is_not_sure(texts):
    issues = [Issue(n, title, body, ("ab"[n % 2],)) for n, (title, body) in enumerate(texts)]
    predictions = Classifier.from_value(train(issues).to_value()).classify(issues)
    assert [0 <= p.confidence <= 1 and not p.sure for p in predictions] == [True] * len(issues)


def test_many_labels_stay_small_and_no_text_is_stored():
    rng = random.Random(0)
    texts = (" ".join(f"word{rng.randrange(9999)}" for _ in range(30)) for _ in range(300))
    issues = [Issue(n, text[:60], text, (f"label {n % 250}",)) for n, text in enumerate(texts)]
    stored = msgspec.msgpack.encode(train(issues).to_value())
    assert len(stored) < 1_300_000
    assert b"word1" not in stored


@pytest.mark.parametrize(
    "change",
    [
        {"format": 2},
        {"labels": ["one", "two"]},
        {"companions": [[9], [], []]},
        {"features": None},
    ],
)
def test_a_damaged_classifier_is_refused(change):
    with pytest.raises(StateIntegrityError, match="agent learn"):
        Classifier.from_value(train(history(12)).to_value() | change)


def test_a_classifier_of_format_1_answers_as_it_always_did():
    """Fails if the features change while `FORMAT` does not. Never regenerate the file."""
    saved = msgspec.json.decode(
        Path(__file__).with_name("format_1.json").read_bytes(),
        type=tuple[Classifier, list[Issue], list[tuple[str, float]]],
    )
    classifier, issues, expected = saved
    found = Classifier.from_value(classifier.to_value()).classify(issues)
    assert [p.label for p in found] == [label for label, _ in expected]
    assert [p.confidence for p in found] == pytest.approx([c for _, c in expected], abs=0.0015)
