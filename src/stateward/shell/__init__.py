"""Commands as steps, with their output and files."""
