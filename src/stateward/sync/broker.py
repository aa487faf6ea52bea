"""The token broker: a fine-grained token, or a GitHub App that mints one for each use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from stateward._util.clock import Clock
from stateward._util.extras import needs
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateNotFoundError,
    StatewardError,
)
from stateward.github.client import GitHubClient
from stateward.github.runtime import mask
from stateward.sync.clone import Clone

TOKEN, APP_ID, APP_KEY = "STATEWARD_SYNC_TOKEN", "STATEWARD_SYNC_APP_ID", "STATEWARD_SYNC_APP_KEY"


class Broker:
    """With `own`, the job's own GITHUB_TOKEN is used for that repository."""

    def __init__(self, clock: Clock, own: str = "") -> None:
        self._clock = clock
        self._own = own
        self._installations: dict[str, int] = {}

    def require(self) -> None:
        if not _variable(TOKEN) and not (_variable(APP_ID) and _variable(APP_KEY)):
            raise StateAccessDeniedError(
                f"This job cannot reach other repositories. Set {TOKEN} to a fine-grained token, "
                f"or {APP_ID} and {APP_KEY} for a GitHub App."
            )

    @contextmanager
    def token(self, repository: str, **permissions: str) -> Iterator[str]:
        """A minted token is good for that repository and those permissions, until the exit."""
        if repository == self._own and (own := _variable("GITHUB_TOKEN")):
            yield own
            return
        self.require()
        if not (_variable(APP_ID) and _variable(APP_KEY)):
            yield _variable(TOKEN)
            return
        token = self._mint(repository, permissions)
        try:
            yield token
        finally:
            # It lapses within the hour in any case.
            with suppress(StatewardError), self._client(token) as client:
                client.delete("/installation/token")

    @contextmanager
    def client(self, repository: str, **permissions: str) -> Iterator[GitHubClient]:
        with self.token(repository, **permissions) as token, self._client(token) as client:
            yield client

    @contextmanager
    def clone(self, repository: str, contents: str = "write") -> Iterator[Clone]:
        with (
            self.token(repository, contents=contents) as token,
            TemporaryDirectory(prefix="stateward-sync-", ignore_cleanup_errors=True) as folder,
        ):
            yield Clone(os.path.realpath(folder), repository, token)

    def _mint(self, repository: str, permissions: dict[str, str]) -> str:
        owner, _, name = repository.partition("/")
        with self._client(self._app_token()) as app:
            if owner not in self._installations:
                try:
                    self._installations[owner] = app.get(f"/repos/{repository}/installation")["id"]
                except StateNotFoundError as error:
                    raise StateAccessDeniedError(
                        f"The GitHub App is not installed on {repository}."
                    ) from error
            path = f"/app/installations/{self._installations[owner]}/access_tokens"
            wanted = {"repositories": [name], "permissions": permissions}
            try:
                token: str = app.post(path, wanted, idempotent=True)["token"]
            except InvalidInputError as error:  # GitHub answers 422 to either cause.
                rights = ", ".join(f"{what}: {how}" for what, how in permissions.items())
                raise StateAccessDeniedError(
                    f"The GitHub App must be installed on {repository}, with `{rights}`. {error}"
                ) from error
        mask(token)
        return token

    def _app_token(self) -> str:
        with needs("sync", "A GitHub App"):
            import jwt

        now = int(self._clock.now())
        claims = {"iss": _variable(APP_ID), "iat": now - 60, "exp": now + 480}
        try:
            return jwt.encode(claims, _variable(APP_KEY).replace("\\n", "\n"), "RS256")
        except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
            raise StateAccessDeniedError(
                f"{APP_KEY} is not an RSA private key. It takes the whole .pem file of the App."
            ) from None

    def _client(self, token: str) -> GitHubClient:
        return GitHubClient.from_environment(token=token, clock=self._clock)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()
