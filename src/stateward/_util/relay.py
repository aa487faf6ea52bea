"""Passes on what a command's background process writes, once Stateward itself has exited.

It is run as a script. With an argument, it lets go of its output after that many silent seconds,
so that a caller who reads it to its end is not kept waiting by a server.
"""

import os
import select
import sys

if __name__ == "__main__":
    patience = float(sys.argv[1]) if sys.argv[1:] else None
    try:
        while select.select([0], [], [], patience)[0] and (data := os.read(0, 65536)):
            while data:
                data = data[os.write(1, data) :]
    except OSError:
        pass
    os.close(1)
    while os.read(0, 65536):  # With no reader, the writer would die of SIGPIPE.
        pass
