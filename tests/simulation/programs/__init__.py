"""Generated programs, run on the real engine through kills, failures and changes to their code."""
