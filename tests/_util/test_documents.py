import pytest

from stateward import InvalidInputError, config
from stateward._util.documents import parse_yaml


@pytest.mark.parametrize(
    "text",
    [
        'state: {retention_steps: !!int ""}',
        "state: {retention_steps: !!int [1]}",
        "state_persistence: {archive: !!timestamp [1]}",
        r'state: {compression: "\ud800"}',
        r'"\ud800": 1',
    ],
)
def test_what_trips_a_library_is_bad_input(text):
    with pytest.raises(InvalidInputError, match="the file"):
        config.parse(parse_yaml(text, "the file"), "the file")


def test_an_emoji_may_be_escaped_as_json_does_it():
    assert parse_yaml(r'text: "\ud83d\ude00"', "the file") == {"text": "\U0001f600"}


def test_what_only_looks_like_a_number_keeps_its_spelling():
    read = parse_yaml("[0123456, 1:30, 1:30.5, 0x10, 2026_01, 0, 0.5, -7]", "the file")
    assert read == ["0123456", "1:30", "1:30.5", "0x10", "2026_01", 0, 0.5, -7]


@pytest.mark.parametrize("spelling", ["10", "010", "1_0", "+10", "'10'"])
def test_where_a_number_is_wanted_it_is_decimal(spelling):
    read = parse_yaml(f"state: {{retention_steps: {spelling}}}", "the file")
    assert config.parse(read, "the file").state.retention_steps == 10
