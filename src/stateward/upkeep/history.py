"""On git, what leaves the store stays in the branch's history until that is dropped too."""

from contextlib import closing
from typing import cast

from stateward.engine import Engine
from stateward.errors import (
    EncryptionKeyError,
    StateAccessDeniedError,
    StateRefusedError,
    StateServiceUnavailableError,
)
from stateward.log.log import MAIN, Log
from stateward.memory.index import Index
from stateward.stores.protocol import StateStoreClient, Versioned
from stateward.upkeep.verify import verify


def versioned(engine: Engine) -> Versioned | None:
    backend = engine.log.backend
    return cast(Versioned, backend.store) if backend.guarantees.versioned else None


def drop_history(engine: Engine, kept: str) -> None:
    """`kept` says what the history would still hold, for the error if it cannot be dropped."""
    if purge := engine.log.backend.guarantees.purge:
        purge()
    if not (store := versioned(engine)):
        return
    try:
        store.drop_history(lambda: verify(engine))
    except StateAccessDeniedError as error:
        raise StateAccessDeniedError(
            f"The branch's history still holds {kept}, because the force-push that drops it was "
            f"refused. Allow force-pushes to the state branch, then run this again. {error}"
        ) from error
    except StateServiceUnavailableError as error:
        raise StateServiceUnavailableError(
            f"The branch's history may still hold {kept}. Run this again. {error}"
        ) from error


def require_no_copy(engine: Engine, key: str) -> None:
    """A clone also gets the tags and branches that were made or copied from the state branch."""
    store = versioned(engine)
    holders = [name for name, copy in (store.copies() if store else ()) if _has(engine, copy, key)]
    if holders:
        raise StateRefusedError(
            f"{key!r} is erased from the store, but the repository has a copy of the store from "
            f"before, which every clone gets: {', '.join(holders)}. Delete that with "
            "`git push REMOTE --delete NAME`, or erase the key there too. Then run this again."
        )


def _has(engine: Engine, copy: StateStoreClient, key: str) -> bool:
    log = Log(copy, namespace=engine.log.namespace, keys=engine.config.keys())
    log.codec.sealing = True  # The copy may be from before the store was sealed.
    if log.identity() != engine.log.identity():
        return False
    with closing(log.stream(MAIN, Index())) as main:
        try:
            main.refresh()
            main.backfill()
        except EncryptionKeyError:
            return True  # It is under an earlier key, which someone may still have.
        return any(version.fate != "erased" for version in main.fold.versions(key))
