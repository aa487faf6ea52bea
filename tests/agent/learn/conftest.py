import pytest


@pytest.fixture(autouse=True)
def words_alone(monkeypatch):
    monkeypatch.setenv("STATEWARD_ENCODER", "off")
