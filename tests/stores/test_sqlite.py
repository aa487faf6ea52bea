import pytest

from stateward import stores
from stateward.stores.contract import StoreContract


class TestSqlite(StoreContract):
    @pytest.fixture
    def connect(self):
        return lambda: stores.connect("sqlite:///state.db")
