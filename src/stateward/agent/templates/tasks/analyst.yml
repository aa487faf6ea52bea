# Studies one area and leaves a plan in governed memory. It can change nothing else.
events: [schedule]

# model: anthropic:claude-haiku-4-5    # default: STATEWARD_MODEL
instructions: |
  Study the folder that the input `area` names, and find its one most useful small improvement.
  Remember a plan for it, with the area as the key: the files, the exact change, and why.
  If nothing is worth doing, remember nothing.

tools: [list_files, search_files, read_file, remember]
memory:
  write: "plan:"
  read: []
  ttl: 6d
