"""The effect kinds that this process can perform."""

from importlib import import_module

from stateward.runs.kinds import EffectKind, UnknownKindError


class Registry:
    def __init__(self) -> None:
        self._own: dict[str, EffectKind] = {}

    def register(self, kind: EffectKind) -> None:
        self._own[kind.name] = kind

    def __call__(self, name: str) -> EffectKind:
        if name in self._own:
            return self._own[name]
        built_in: dict[str, EffectKind] = import_module("stateward.proposals.kinds").BUILT_IN
        if name not in built_in:
            known = ", ".join(sorted({*built_in, *self._own}))
            raise UnknownKindError(f"There is no effect kind {name!r}. There are: {known}.")
        return built_in[name]
