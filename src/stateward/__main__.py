from stateward.cli import main

main()
