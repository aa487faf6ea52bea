name: Stateward learn

# Trains the classifier that spares triage the model on easy issues. No model runs here.

on:
  schedule:
    - cron: "7 3 * * 0"
  workflow_dispatch:

permissions: {}

concurrency:
  group: stateward-learn
  queue: max

jobs:
  learn:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write # to push the state's branch
      issues: read
    steps:
{% include "github/templates/checkout.yml" %}
      - uses: << action >>
        with:
          run: stateward agent learn
          read-only: false
          extras: learn
{% include "github/templates/key_env.yml" %}
