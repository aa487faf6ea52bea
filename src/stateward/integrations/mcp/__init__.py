"""Memory and checkpoints for any client of the Model Context Protocol."""
