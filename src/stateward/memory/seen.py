"""What a step has read, so that it writes over nothing that it has not seen."""


class Seen:
    """A generation of 0 stands for a key that was found missing."""

    def __init__(self) -> None:
        self.generations: dict[str, int] = {}
        self.prefixes: set[str] = set()
        """Those that were listed to the end. Any other key under one was found missing."""

    def of(self, key: str) -> int | None:
        if key in self.generations:
            return self.generations[key]
        return 0 if key.startswith(tuple(self.prefixes)) else None

    def note(self, key: str, generation: int) -> None:
        """The first read counts, since what is written may have been worked out from it."""
        if self.of(key) is None:
            self.generations[key] = generation
