
  call-%NAME%:
    needs: [wake, operate]
    if: ${{ !cancelled() && fromJSON(needs.wake.result != 'skipped' && needs.wake.outputs.messages || needs.operate.result != 'skipped' && needs.operate.outputs.messages || '{}')['%TARGET%'] }}
    concurrency:
      group: stateward-sync-%NAME%
    permissions:
      id-token: write # proves who sent the reply
    uses: %TARGET%/.github/workflows/stateward-sync-target.yml@main # zizmor: ignore[unpinned-uses]
    with:
      message: ${{ fromJSON(needs.wake.result != 'skipped' && needs.wake.outputs.messages || needs.operate.result != 'skipped' && needs.operate.outputs.messages || '{}')['%TARGET%'] }}
    secrets:
      key: ${{ secrets.STATEWARD_SYNC_TARGET_KEY_%SECRET% }}
      token: ${{ secrets.STATEWARD_SYNC_TOKEN_%SECRET% }}
      state-key: ${{ secrets.STATE_ENCRYPTION_KEY_%SECRET% }}
