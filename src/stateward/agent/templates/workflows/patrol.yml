name: Stateward patrol

on:
  schedule:
    - cron: "23 4 * * 1"
  workflow_dispatch: # Also how a run that reached its deadline is continued.

permissions: {}

concurrency:
  group: stateward-patrol
  queue: max

jobs:
  work:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
      actions: read # to find what a killed job left
    steps:
{% include "github/templates/checkout.yml" %}
{% include "agent/templates/workflows/_sandbox.yml" %}
      - uses: << action >>
        with:
          run: stateward agent run patrol
          series: patrol
          extras: agent
          deadline: 12m
        env:
{% include "agent/templates/workflows/_model.yml" %}

  apply:
    needs: work
    if: always()
    permissions:
      contents: write # to push the state's branch
      issues: write # to ask for approval
      pull-requests: write # to open what was approved
      actions: write # to dispatch a continuation
{% include "agent/templates/workflows/_apply.yml" %}
