"""The built-in effect kinds."""

from stateward.runs.kinds import EffectKind

BUILT_IN: dict[str, EffectKind] = {}
