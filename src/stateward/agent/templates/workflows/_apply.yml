    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: %CHECKOUT%
        with:
          ref: ${{ github.event.repository.default_branch }} # for the rules in the config
          persist-credentials: false
      - id: apply
        uses: %ACTION%
        with:
          mode: apply
        env:
          %KEY%
      - name: Ask for approval
        if: steps.apply.outputs.reason == 'approval'
        uses: %ACTION%
        with:
          run: stateward agent approvals
          read-only: false
        env:
          %KEY%
