# Carries out the analysts' plans. One that was revoked or has expired never reaches it.
events: [schedule]

# model: anthropic:claude-haiku-4-5    # default: STATEWARD_MODEL
instructions: |
  The notes in memory are analysts' plans. Check each against the files, carry out those that
  are right, and open one pull request for all of them.

tools: [recall, search_files, read_file, edit_file, write_file, open_pull_request]
memory:
  needs: "plan:"
