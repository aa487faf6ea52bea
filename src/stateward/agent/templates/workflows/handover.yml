name: Stateward handover

# Analysts work side by side and leave plans in governed memory. An executor carries them out.

on:
  schedule:
    - cron: "41 4 * * 2"
  workflow_dispatch:

permissions: {}

concurrency:
  group: stateward-handover
  queue: max

jobs:
  analyse:
    strategy:
      fail-fast: false
      matrix:
        area: [src, docs]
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
          run: stateward agent run analyst --input "area=$AREA"
          name: ${{ matrix.area }}
          series: analyst-${{ matrix.area }}
          extras: agent
        env:
{% include "agent/templates/workflows/_model.yml" %}
          AREA: ${{ matrix.area }}

  save-plans:
    needs: analyse
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write # to push the state's branch
      actions: read # to fetch the proposals
    steps:
{% include "github/templates/checkout.yml" %}
      - uses: << action >>
        with:
          mode: apply
{% include "github/templates/key_env.yml" %}

  execute:
    needs: save-plans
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
          run: stateward agent run executor
          name: executor
          extras: agent
        env:
{% include "agent/templates/workflows/_model.yml" %}

  apply:
    needs: execute
    if: always()
    permissions:
      contents: write # to push the state's branch
      issues: write # to ask for approval
      actions: read # to fetch the proposals
{% include "agent/templates/workflows/_apply.yml" %}
