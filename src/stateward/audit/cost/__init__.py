"""What a month of runs would cost on each engine."""
