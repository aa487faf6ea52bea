"""The agent: its loop, tools, guardrails, and what it learns."""
