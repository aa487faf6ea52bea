import os
from contextlib import closing

import pytest

from stateward import stores
from stateward.errors import StateIntegrityError
from stateward.stores.contract import StoreContract
from stateward.stores.sqlite import SqliteStore


class TestSqlite(StoreContract):
    @pytest.fixture
    def connect(self):
        return lambda: stores.connect("sqlite:///state.db")


@pytest.mark.parametrize("loss", ["deleted", "replaced", "log deleted", "folder moved"])
def test_a_store_whose_file_has_gone_acknowledges_nothing(loss):
    with closing(SqliteStore("kept/s.db")) as store:
        store.save("main", 0, b"a")
        if loss == "folder moved":
            os.rename("kept", "elsewhere")
        else:
            os.remove("kept/s.db-wal" if loss == "log deleted" else "kept/s.db")
        if loss == "replaced":
            open("kept/s.db", "x").close()
        for call in (lambda: store.save("main", 1, b"b"), lambda: store.load("main", 0, 9)):
            with pytest.raises(StateIntegrityError, match="deleted, moved or replaced"):
                call()
