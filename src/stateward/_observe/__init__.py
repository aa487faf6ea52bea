"""How Stateward tells the outside what it does: logs, telemetry and alerts."""
