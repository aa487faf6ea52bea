"""The objects in a graph's state."""

from collections.abc import Collection, Iterable
from typing import Any

# A job that only reads a thread must know LangChain's own classes too.
import langchain_core.documents.base
import langchain_core.messages.utils  # noqa: F401
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import Item

from stateward.values.codec import Codec
from stateward.values.packing import unknown_type

_SERIALIZER = JsonPlusSerializer(allowed_msgpack_modules=None)
_LEFT_TO_LANGGRAPH = ("ipaddress", "numpy", "re")
_BASES: tuple[type, ...] = (str, int, float, list, dict)


class GraphCodec(Codec):
    holders = (Item,)
    modules = (
        "langchain_core.documents.",
        "langchain_core.messages.",
        "langgraph.checkpoint.serde.types",
        "langgraph.store.base",
        "langgraph.types",
    )

    def __init__(
        self, types: Iterable[type] = (), schema: Collection[tuple[str, ...]] | None = None
    ) -> None:
        """LangGraph's strict mode gives the classes in the graph's `schema`, by module and name."""
        super().__init__(types)
        self.schema = schema

    def holds_data(self, cls: type) -> bool:
        # `Send` is in the package langgraph, which a checkpointer does not depend on.
        name = (cls.__module__, cls.__name__)
        return name == ("langgraph.types", "Send") or super().holds_data(cls)

    def trusts(self, cls: type) -> bool:
        if self.schema is None:
            return super().trusts(cls)
        return self.declared(cls) or (cls.__module__, cls.__name__) in self.schema

    def how_to_declare(self, name: str) -> str:
        if self.schema is None:
            return super().how_to_declare(name)
        return (
            "LANGGRAPH_STRICT_MSGPACK is set, so name that class in the graph's state schema, or "
            f"pass types=[{name}]."
        )

    def dump_other(self, value: object) -> Any:
        """As LangGraph does, keeps an exception as its text, and a subclass as its built-in."""
        if isinstance(value, BaseException):
            return repr(value)
        if base := next((base for base in _BASES if isinstance(value, base)), None):
            return self._dump(base(value))
        if type(value).__module__ not in _LEFT_TO_LANGGRAPH:
            raise unknown_type(type(value))
        try:
            return self.tagged("langgraph", _SERIALIZER.dumps_typed(value)[1])
        except TypeError:
            raise unknown_type(type(value)) from None

    def load_other(self, kind: str, value: Any) -> Any:
        if kind == "langgraph":
            return _SERIALIZER.loads_typed(("msgpack", value))
        return super().load_other(kind, value)
