"""Read-only reports: a run's timeline, the inbox, transactions and cost."""
