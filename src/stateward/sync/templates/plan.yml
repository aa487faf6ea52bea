# Edit this, then run the workflow "Stateward sync" with the command dry-run, and then start.
name: bump
on_moved: replan # or pause, compensate
on_failure: compensate # or pause
timeout: 1h
targets:
