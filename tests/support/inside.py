"""The one place where tests reach past the public interface."""

from stateward.state import engine_of

__all__ = ["engine_of"]
