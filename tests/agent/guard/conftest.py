import pytest

from stateward.agent.guard import Workspace


@pytest.fixture
def workspace(tmp_path):
    """A checkout, with the file `outside.txt` beside it."""
    root = tmp_path / "work"
    for name in ("src/app.py", ".git/config", ".github/workflows/ci.yml", ".stateward/state.db"):
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(f"text of {name}")
    (tmp_path / "outside.txt").write_text("private")
    return Workspace(root)
