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
      - uses: %CHECKOUT%
        with:
          persist-credentials: false
      - uses: %ACTION%
        with:
          run: stateward agent run analyst --input "area=$AREA"
          name: ${{ matrix.area }}
          series: analyst-${{ matrix.area }}
          extras: agent
        env:
          STATEWARD_MODEL: ${{ vars.STATEWARD_MODEL }}
          MODEL_API_KEY: ${{ secrets.MODEL_API_KEY }}
          %KEY%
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
      - uses: %CHECKOUT%
        with:
          persist-credentials: false
      - uses: %ACTION%
        with:
          mode: apply
        env:
          %KEY%

  execute:
    needs: save-plans
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: read
      actions: read # to find what a killed job left
    steps:
      - uses: %CHECKOUT%
        with:
          persist-credentials: false
      - uses: %ACTION%
        with:
          run: stateward agent run executor
          name: executor
          extras: agent
        env:
          STATEWARD_MODEL: ${{ vars.STATEWARD_MODEL }}
          MODEL_API_KEY: ${{ secrets.MODEL_API_KEY }}
          %KEY%

  apply:
    needs: execute
    if: always()
    permissions:
      contents: write # to push the state's branch
      issues: write # to ask for approval
      actions: read # to fetch the proposals
%APPLY%
