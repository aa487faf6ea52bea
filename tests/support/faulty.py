"""A real store that fails on command."""

import threading

from stateward import StateServiceUnavailableError
from stateward.stores import Guarantees
from stateward.stores.sqlite import SqliteStore


class Faulty:
    """`fault(method, stream, landed)` runs before and after each call, and may raise."""

    def __init__(self, path="faulty.db", **guarantees):
        self.real = SqliteStore(path)
        self.guarantees = Guarantees(**guarantees)
        self.fault = lambda method, stream, landed: None
        self.calls = []
        self._healed = threading.Event()

    def __getattr__(self, method):
        call = getattr(self.real, method)
        if method not in ("save", "load", "list", "trim"):
            return call

        def faulty(stream, *arguments):
            self.calls.append((method, stream))
            self.fault(method, stream, False)
            result = call(stream, *arguments)
            self.fault(method, stream, True)
            return result

        return faulty

    def down(self):
        def fault(*call):
            raise StateServiceUnavailableError("The store is down.")

        self.fault = fault

    def hang(self):
        self._healed.clear()
        self.fault = lambda *call: self._healed.wait()

    def heal(self):
        self.fault = lambda *call: None
        self._healed.set()

    def fail_at(self, number, error, *, lasting):
        """Counts each call twice: before it is made, and when its reply is due."""
        seen = 0

        def fault(*call):
            nonlocal seen
            seen += 1
            if seen == number or (lasting and seen > number):
                self.failed = True
                raise error

        self.failed, self.fault = False, fault
