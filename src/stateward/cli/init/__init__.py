"""What `stateward init` writes, and where the action that it refers to lives."""
