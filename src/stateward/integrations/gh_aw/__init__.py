"""GitHub Agentic Workflows: carrying proposals through its safe outputs, and moving in."""
