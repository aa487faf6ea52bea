"""The Temporal store. `workflows` explains how a stream is kept."""

from stateward.stores.temporal.client import TemporalStore
from stateward.stores.temporal.settings import read_settings


def connect(url: str) -> TemporalStore:
    return TemporalStore(read_settings(url))
