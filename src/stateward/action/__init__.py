"""The GitHub Action. `action/bootstrap.py` starts it, with the step's inputs in the environment."""
