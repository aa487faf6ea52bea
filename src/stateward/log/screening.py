"""The last check for secrets, on each new record that is bound for a store or a proposals file.

A remark is only read by people, so a secret in it is masked. Names and data must come back as they
were given, so where there is no key to protect a secret in them, the write is refused. Results,
checkpoints and facts' values are not looked at again: `values` has dealt with their secrets.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from stateward._util.redact import Secret, holds_secret, redact, split
from stateward.errors import InvalidInputError
from stateward.log import records as kinds
from stateward.log.records import Record

# A shorter masked value would be found by chance in digests and ids.
_SHORTEST = 6
_BLOCK_BYTES, _OVERLAP_BYTES = 1_000_000, 32_768
_REMARKS: dict[type, str] = {
    kinds.Source: "reason",
    kinds.Forget: "reason",
    kinds.Approval: "comment",
    kinds.Withdrawal: "reason",
}


def screen(stream: str, records: Iterable[Record[Any]], *, sealed: bool) -> None:
    for record in records:
        payload = record.payload
        if (field := _REMARKS.get(type(payload))) and (remark := getattr(payload, field)):
            record.payload = replace(payload, **{field: redact(remark)})
        if sealed:
            continue
        # Whatever withdraws or ends something passes, so that older state can be cleaned up.
        match payload:
            case kinds.Result() | kinds.Checkpoint():
                pass
            case kinds.Fact():
                names = (payload.key, payload.source, payload.source_version, *payload.tags)
                names += tuple(citation.path for citation in payload.cites)
                caller = (payload.agent, payload.session)
                refuse_secrets([*names, *caller], "The fact's key, source or tag")
            case kinds.Source(status="active"):
                refuse_secrets([payload.id], "The source's name")
            case kinds.RunState(status="running"):
                refuse_secrets([record.run, payload.series], "The run's id or series")
            case kinds.Proposal():
                refuse_secrets([record.step], "The proposal's name")
                _refuse_in_json(payload.arguments, f"The {payload.kind} that is proposed")
            case kinds.Approval(answer=""):
                refuse_secrets([record.step], "The approval's name")
                _refuse_in_json(payload.action, "The action to approve")
            case kinds.Sent():
                refuse_secrets([payload.name], "The value's name")
            case kinds.Event() if stream.startswith("data/"):
                _refuse_in_json(payload.data, "The state to save")


def refuse_secrets(texts: Iterable[str], what: str) -> None:
    """For what is about to be stored as it is, without a key."""
    if secret := _first("\n".join(texts)):
        held = f"the value of {secret.variable}" if secret.variable else "a credential"
        raise InvalidInputError(
            f"{what} holds {held}, and the store is not encrypted, so nothing was written. Leave "
            "the secret out, or set STATE_ENCRYPTION_KEY."
        )


def refuse_secrets_in_bytes(data: bytes, what: str) -> None:
    for start in range(0, len(data), _BLOCK_BYTES):
        block = bytes(data[start : start + _BLOCK_BYTES + _OVERLAP_BYTES])
        if holds_secret(block):
            refuse_secrets([block.decode(errors="surrogateescape")], what)


def _first(text: str) -> Secret | None:
    for piece in split(text):
        if type(piece) is Secret and len(piece.text) >= _SHORTEST:
            return piece
    return None


def _refuse_in_json(raw: msgspec.Raw, what: str) -> None:
    data = bytes(raw)
    # Escapes can hide a shape, and JSON's punctuation can fake one. Most data has neither.
    if b"\\" in data or _first(data.decode()):
        refuse_secrets(_texts(msgspec.json.decode(data)), what)


def _texts(tree: Any) -> Iterator[str]:
    waiting = [tree]
    while waiting:
        if isinstance(node := waiting.pop(), str):
            yield node
        elif isinstance(node, dict):
            waiting += [*node, *node.values()]
        elif isinstance(node, list):
            waiting += node
