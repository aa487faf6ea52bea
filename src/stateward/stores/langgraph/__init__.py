"""The store inside a LangGraph checkpointer's database. `streams` explains the layout."""

from stateward.errors import InvalidInputError
from stateward.stores import redact
from stateward.stores.langgraph.streams import LangGraphStore


def connect(url: str) -> LangGraphStore:
    database = url.removeprefix("langgraph+")
    scheme, _, rest = database.partition("://")
    if scheme.lower() == "sqlite" and rest.startswith("/") and rest not in ("/", "/:memory:"):
        from stateward.stores.langgraph.sqlite import SqliteCheckpointer

        return LangGraphStore(SqliteCheckpointer(rest[1:]))
    if scheme.lower() in ("postgres", "postgresql"):
        from stateward.stores.langgraph.postgres import PostgresCheckpointer

        return LangGraphStore(PostgresCheckpointer(f"postgresql://{rest}"))
    raise InvalidInputError(
        f"{redact(url)!r} does not name the database of a LangGraph checkpointer. Write "
        "langgraph+sqlite:///checkpoints.db or langgraph+postgresql://HOST/DATABASE."
    )
