import pytest
from support.resume import kill_and_resume
from support.servers import KINDS, use


def test_a_killed_run_resumes_on_sqlite():
    kill_and_resume("sqlite:///state.db")


@pytest.mark.parametrize("kind", [*KINDS, "pgbouncer"])
def test_a_killed_run_resumes_on_a_server(kind, monkeypatch):
    kill_and_resume(use(kind, monkeypatch).url())
