"""Coverage-guided fuzzing of one target: python -m fuzz TARGET [libFuzzer's options]"""

import logging
import random
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["stateward"]):
    from fuzz.mutations import mutate
    from fuzz.targets import TARGETS


def either(data, largest, seed):
    dice = random.Random(seed)
    return atheris.Mutate(data, largest) if dice.random() < 0.4 else mutate(data, dice)[:largest]


if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"{__doc__}\nThe targets: {', '.join(TARGETS)}")
logging.disable()
target, samples = TARGETS[sys.argv[1]]
corpus = Path(tempfile.mkdtemp(prefix="corpus-"))
for number, sample in enumerate(samples()):
    (corpus / str(number)).write_bytes(sample)
limits = ["-max_len=20000", "-len_control=0", "-timeout=20", "-rss_limit_mb=1024"]
arguments = [sys.argv[0], str(corpus), *limits, f"-artifact_prefix={corpus}/", *sys.argv[2:]]
atheris.Setup(arguments, target, custom_mutator=either)
atheris.Fuzz()
