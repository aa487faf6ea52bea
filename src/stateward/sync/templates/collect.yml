
  collect:
    needs: [%NEEDS%]
    if: ${{ !cancelled() && contains(toJSON(needs), 'sw1.') }}
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      actions: write # starts the next round
      contents: write # the state branch
    steps:
      %STEPS%
      - name: Start the next round
        run: gh workflow run stateward-sync.yml --repo "$GITHUB_REPOSITORY" --ref "$GITHUB_REF_NAME"
        env:
          GH_TOKEN: ${{ github.token }}
