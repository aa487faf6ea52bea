name: chore
instructions: Publish the next release.
tools: [look_up, remember, write_file, publish, check]
tool_files: [programs.py]
