- name: Take the reply of %TARGET%
  if: ${{ !cancelled() && needs.call-%NAME%.outputs.reply }}
  run: exec stateward sync receive
  env:
    STATEWARD_SYNC_MESSAGE: ${{ needs.call-%NAME%.outputs.reply }}
    GITHUB_TOKEN: ${{ github.token }}
    STATE_ENCRYPTION_KEY: ${{ secrets.STATE_ENCRYPTION_KEY }}
    STATEWARD_WEBHOOK: ${{ secrets.STATEWARD_WEBHOOK }}
    STATEWARD_SYNC_KEY: ${{ secrets.STATEWARD_SYNC_KEY }}
    STATEWARD_SYNC_TOKEN: ${{ secrets.STATEWARD_SYNC_TOKEN }}
    STATEWARD_SYNC_APP_ID: ${{ vars.STATEWARD_SYNC_APP_ID }}
    STATEWARD_SYNC_APP_KEY: ${{ secrets.STATEWARD_SYNC_APP_KEY }}
