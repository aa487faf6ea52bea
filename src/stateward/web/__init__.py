"""`stateward ui`: a local page over any store.

It has no rules of its own. Values come through the gate, and actions are the command line's calls.
"""
