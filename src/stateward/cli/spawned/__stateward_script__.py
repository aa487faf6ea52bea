"""A worker that `multiprocessing` spawns imports the user's file by this name."""

import os

__file__ = os.environ["STATEWARD_SCRIPT"]
with open(__file__, "rb") as _source:
    exec(compile(_source.read(), __file__, "exec"))
