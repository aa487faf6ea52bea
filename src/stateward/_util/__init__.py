"""What every layer may use: time, text, retries, processes and secrets."""
