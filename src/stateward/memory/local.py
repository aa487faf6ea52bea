"""The files that this machine keeps for a store: the index, folds and the remembered head.

They are named after the *place* of the store, so that another store in that place is noticed.
"""

import os
import re
from contextlib import suppress
from hashlib import sha256

from stateward.config import cache_folder
from stateward.errors import InvalidInputError, StateNotFoundError
from stateward.log.cache import ENDING

_ID_DIGITS = 12

# For these schemes, the environment supplies what the URL leaves out.
_VARIABLES = {
    "postgres": ("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGSERVICE", "PGUSER"),
    "s3:": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
    "temporal": ("TEMPORAL_ADDRESS", "TEMPORAL_NAMESPACE"),
}


def place_of(url: str) -> str | list[str]:
    """The same for a new password, and from any folder of a checkout."""
    url = re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", url)
    kind = url.lower().removeprefix("langgraph+")
    if kind.startswith("git+") and "://" not in url:
        is_remote_name = re.fullmatch(r"(?i)git\+[\w-]+(\?.*)?", url)
        return [url, _checkout() if is_remote_name else os.getcwd()]
    if kind.startswith("sqlite:///"):
        return ["langgraph", os.path.abspath(os.path.expanduser(url.partition(":///")[2]))]
    names = next((names for start, names in _VARIABLES.items() if kind.startswith(start)), ())
    settings = [f"{name}={os.environ[name]}" for name in names if os.environ.get(name)]
    return [url, *settings] if settings else url


def _checkout() -> str:
    folder = os.getcwd()
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == (folder := os.path.dirname(folder)):
            return os.getcwd()
    return folder


def stem(*place: object) -> str:
    """The path of the place's files, without their endings. Empty if there is no cache."""
    try:
        folder = cache_folder("index")
    except OSError:
        return ""
    return os.path.join(folder, sha256(ascii(list(place)).encode()).hexdigest()[:32])


def short_id(index: str) -> str:
    return os.path.basename(index)[:_ID_DIGITS]


def accepting(index: str) -> str:
    """The command needs no URL, key or working folder, so it can be pasted as it is."""
    return f"stateward accept-loss {short_id(index)}"


def head_path(index: str) -> str:
    folder, name = os.path.split(index)
    return index and os.path.join(folder, name.partition(".")[0] + ".head")


def remove_other_indexes(index: str) -> None:
    """One in another version's layout, a killed job's copy or a fold would keep erased values."""
    folder, name = os.path.split(index)
    with suppress(OSError):
        for other in os.listdir(folder):
            same_place = other.partition(".")[0] == name.partition(".")[0]
            holds_values = ".db" in other or other.endswith(ENDING)
            if same_place and holds_values and not other.startswith(name):
                os.remove(os.path.join(folder, other))


def forget(place: str) -> None:
    """Removes the files of the place that has this short id."""
    if not re.fullmatch(f"[0-9a-f]{{{_ID_DIGITS}}}", place := place.strip().lower()):
        raise InvalidInputError(f"{place!r} is not a store's id. Copy it from the refusal.")
    folder = cache_folder("index")
    if not (names := sorted(name for name in os.listdir(folder) if name.startswith(place))):
        raise StateNotFoundError(
            f"{folder} has nothing on a store {place}. Run this on the machine that refused it, "
            "as the same user."
        )
    for name in names:
        with suppress(FileNotFoundError):
            os.remove(os.path.join(folder, name))
