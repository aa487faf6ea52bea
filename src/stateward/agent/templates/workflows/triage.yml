name: Stateward triage

on:
  issues:
    types: [opened, reopened, labeled, unlabeled]
  workflow_dispatch:
    inputs:
      number:
        description: The issue to triage
      run-id:
        description: Or a paused run to continue

permissions: {}

concurrency:
  group: stateward-triage<< each >>
  queue: max

jobs:
  work:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
      issues: read
      actions: read # to find what a killed job left
    steps:
{% include "github/templates/checkout.yml" %}
{% include "agent/templates/workflows/_sandbox.yml" %}
      - uses: << action >>
        with:
          run: stateward agent run triage
          extras: agent,learn
          deadline: 12m
        env:
{% include "agent/templates/workflows/_model.yml" %}

  apply:
    needs: work
    if: always()
    permissions:
      contents: write # to push the state's branch
      issues: write # to label and comment
      actions: write # to dispatch a continuation
{% include "agent/templates/workflows/_apply.yml" %}
