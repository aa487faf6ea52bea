"""The checks of `stateward doctor`. None of them changes anything."""
