name: Stateward sync target

# This runs as the orchestrator, with the secrets that the orchestrator passes.
on:
  workflow_call:
    inputs:
      message:
        type: string
        required: true
    secrets:
      key:
        required: true
      token:
        required: true
      state-key:
        required: false
    outputs:
      reply:
        value: ${{ jobs.receive.outputs.reply }}

permissions: {}

jobs:
  receive:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      id-token: write # proves who sent the reply
    outputs:
      reply: ${{ steps.sync.outputs.reply }}
    steps:
{% set other_repository = true %}
{% include "sync/templates/_install.yml" %}
      - id: sync
        name: Perform or undo the request
        run: exec stateward sync receive > /dev/null
        env:
          GITHUB_TOKEN: ${{ secrets.token }}
          STATE_ENCRYPTION_KEY: ${{ secrets.state-key }}
          STATEWARD_SYNC_MESSAGE: ${{ inputs.message }}
          STATEWARD_SYNC_TARGET_KEY: ${{ secrets.key }}
