name: Stateward job

on:
  workflow_dispatch: # Also how a run that reached its deadline is continued.
  # schedule: [{cron: "17 3 * * *"}]

permissions: {}

# One at a time. Nothing running is cancelled, and nothing waiting is dropped.
concurrency:
  group: stateward-job
  queue: max

jobs:
  work:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
{% if on_issues %}
      issues: read
{% endif %}
      actions: read # to find what a killed job left
    steps:
{% include "github/templates/checkout.yml" %}
{% if runs_agent %}
{% include "agent/templates/workflows/_sandbox.yml" %}
{% endif %}
      # It caches its own installation. Pass event text through `env`, never inside `run`.
      - uses: << action >>
        with:
          run: << run >>
          series: job
          deadline: 12m
{% if extra %}
          extras: << extra >>
{% endif %}
{% include "github/templates/key_env.yml" %}

  apply:
    needs: work
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: << "write # to push the state's branch" if on_git else "read" >>
{% if on_issues %}
      issues: write
{% endif %}
      actions: write # to dispatch a continuation
    steps:
{% include "github/templates/checkout.yml" %}
      - uses: << action >>
        with:
          mode: apply
{% if extra %}
          extras: << extra >>
{% endif %}
{% include "github/templates/key_env.yml" %}
