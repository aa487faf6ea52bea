"""LangGraph and LangChain on Stateward: a checkpointer, and a governed long-term store."""

from stateward._util.extras import needs

with needs("langgraph", "The LangGraph integration"):
    from stateward.integrations.langgraph._saver import StatewardSaver
    from stateward.integrations.langgraph._store import StatewardStore

__all__ = ["StatewardSaver", "StatewardStore"]
