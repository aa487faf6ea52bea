"""The one place where tests reach past the public interface."""


def engine_of(state):
    """The wiring behind a handle: its log, its main stream, its gate and its runs."""
    return state._engine
