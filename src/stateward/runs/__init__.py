"""Runs: steps that replay, effects that never blindly repeat, checkpoints and approvals."""
