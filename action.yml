name: Stateward
description: Runs a command with resumable, audited state, from a job that needs no write token.
branding:
  icon: save
  color: blue

inputs:
  mode:
    description: >-
      `run` runs the command. `apply` commits what this workflow run proposed, and dispatches a
      continuation. `upkeep` continues due runs, keeps the standing issue and runs gc.
      `install` puts `stateward` on the PATH. `gh-aw` serves memory to an agentic
      workflow.
    default: run
  run:
    description: The command, for bash. Never put `github.event` text in it; use `env`.
  series:
    description: Names recurring work. Its unfinished run is resumed, or else a new one starts.
  run-id:
    description: Names one run. By default it is made from the workflow run's id.
  name:
    description: Tells apart the jobs of a matrix.
  matrix:
    description: Leave it out. It keeps a job of a matrix from replaying another's run.
    default: ${{ toJSON(matrix) }}
  deadline:
    description: How long the command may work before its run pauses, such as `5h30m`.
  read-only:
    description: >-
      `true` keeps writes as proposals for an apply job. `false` writes to the store. The default
      is `true`, except with the store `artifact:`.
  store:
    description: A store URL. The default is the config's, or else this repository's git branch.
  max-continuations:
    description: How many workflow runs in a row `apply` may dispatch.
    default: "10"
  kinds:
    description: For `apply` and `upkeep`, a Python file that defines effect kinds.
  extras:
    description: Extras to install, such as `agent,postgres`.
  cache-state:
    description: In a read-only job, keeps the local copy of the store in the Actions cache.
    default: "false"
  python:
    description: Python 3.11 or later. If it has Stateward already, nothing is installed.
  working-directory:
    description: Where the command runs and the config is looked for.
  token:
    description: Passed on as GITHUB_TOKEN, unless the step sets that.
    default: ${{ github.token }}

outputs:
  run-id:
    description: The run's id. It is the same in re-runs and continuations.
  resumed:
    description: "`true` if an earlier attempt began the run."
  paused:
    description: "`true` if the run stopped with its work kept."
  reason:
    description: Why it paused, such as `deadline`, `proposed` or `in_doubt`.
  head:
    description: The store's head, for `stateward verify --head`.

runs:
  using: node24
  main: action/main.cjs
  post: action/post.cjs
  post-if: always()
