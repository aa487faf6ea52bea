"""Changes that keep a document well-formed, and so reach the checks behind the parser."""

import re

_ATOM = re.compile(
    rb'"(?:[^"\\\n]|\\.)*+"(?!:)|(?<=[:,\[ ])(?:-?\d[\d.]*|true|false|null)(?=[,\]}\n])'
)
_NUMBERS = [0, -1, 1, 2, 2**53, 2**63 - 1, 2**63, -(2**63) - 1, 10**400, 0.5, 1e12, -6.8e10]
_OTHERS = [
    *("null", "true", "[]", "{}", "[[]]", '[["a",1]]', "{1: 2}", ".nan", ".inf", "1e999"),
    *('{"$int":1}', '{"$dict":[[[],1]]}', '{"$dict":[[1,1]]}', '{"$bytes":"!"}', '{"$ref":"#"}'),
    *("!!binary AA==", "!!set {a}", '!!int ""', "&x [*x]", "[" * 300 + "]" * 300),
]
_TEXTS = [
    "",
    " ",
    "#",
    "a#x",
    "\\u0000",
    "\\ud800",
    "é",
    "file:\\u0000",
    "${X}",
    "x" * 2000,
    "main",
]


def mutate(data, dice):
    for _ in range(dice.choice([1, 1, 2, 3])):
        data = dice.choice([_atom] * 6 + [_line, _byte])(data, dice)
    return data


def _atom(data, dice):
    if not (atoms := list(_ATOM.finditer(data))):
        return data
    old = dice.choice(atoms)
    alike = [f'"{text}"' for text in _TEXTS] if old[0].startswith(b'"') else _NUMBERS
    new = dice.choice([alike, alike, _OTHERS, None])
    new = str(dice.choice(new)).encode() if new else dice.choice(atoms)[0]
    return data[: old.start()] + new + data[old.end() :]


def _line(data, dice):
    lines = data.split(b"\n")
    line = lines.pop(dice.randrange(len(lines)))
    for _ in range(dice.randrange(3)):
        lines.insert(dice.randint(0, len(lines)), line)
    return b"\n".join(lines)


def _byte(data, dice):
    at = dice.randint(0, len(data))
    return data[:at] + dice.randbytes(1) + data[at + dice.choice([0, 1, 1, 1, len(data)]) :]
