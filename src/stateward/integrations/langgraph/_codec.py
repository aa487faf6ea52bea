"""The objects in a graph's state."""

from collections.abc import Collection
from typing import Any

# A job that only reads a thread must know LangChain's own classes too.
import langchain_core.documents.base
import langchain_core.messages.utils  # noqa: F401
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import Item

from stateward.errors import InvalidInputError
from stateward.integrations._objects import Codec, UnstorableError

_SERIALIZER = JsonPlusSerializer(allowed_msgpack_modules=None)
_LEFT_TO_LANGGRAPH = ("ipaddress", "numpy", "re")
_BASES: tuple[type, ...] = (str, int, float, list, dict)


class GraphCodec(Codec):
    holders = (Item,)

    def __init__(self, allowed: Collection[tuple[str, ...]] | None = None) -> None:
        """With `allowed`, only those classes and the framework's own are rebuilt."""
        super().__init__()
        self.allowed = allowed

    def holds_data(self, cls: type) -> bool:
        if cls.__name__ == "_TranscriptWrite":
            raise InvalidInputError(
                "StatewardSaver does not take a TranscriptChannel. Use add_messages: each message "
                "is stored once all the same."
            )
        # `Send` is in the package langgraph, which a checkpointer does not depend on.
        name = (cls.__module__, cls.__name__)
        return name == ("langgraph.types", "Send") or super().holds_data(cls)

    def find(self, name: str) -> type:
        cls = super().find(name)
        own = cls.__module__.startswith(("langgraph.", "langchain_core."))
        if not (own or self.allowed is None or (cls.__module__, cls.__name__) in self.allowed):
            raise InvalidInputError(
                f"The stored state holds a {name}. LANGGRAPH_STRICT_MSGPACK is set, so name that "
                "class in the graph's state schema."
            )
        return cls

    def dump_other(self, value: object) -> Any:
        """As LangGraph does, keeps an exception as its text, and a subclass as its built-in."""
        if isinstance(value, BaseException):
            return repr(value)
        if base := next((base for base in _BASES if isinstance(value, base)), None):
            return self._dump(base(value))
        if type(value).__module__ not in _LEFT_TO_LANGGRAPH:
            raise UnstorableError(value)
        try:
            return self.tagged("langgraph", _SERIALIZER.dumps_typed(value)[1])
        except TypeError:
            raise UnstorableError(value) from None

    def load_other(self, kind: str, value: Any) -> Any:
        if kind == "langgraph":
            return _SERIALIZER.loads_typed(("msgpack", value))
        return super().load_other(kind, value)
