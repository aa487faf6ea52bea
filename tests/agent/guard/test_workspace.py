import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stateward.agent.guard import Workspace
from stateward.errors import InvalidInputError, StateAccessDeniedError


@pytest.fixture
def linked(workspace):
    links = {"up": "..", "git": ".git", "hub": ".github", "new": "../new", "code": "src"}
    for name, target in {**links, "loop": "loop", "app": "src/app.py"}.items():
        (workspace.root / name).symlink_to(target)
    return workspace


@pytest.mark.parametrize(
    "path", [".gitignore", ".github/CODEOWNERS", "docs/workflows/a", "a.git/b", "新/文件", "."]
)
def test_allows_ordinary_paths(workspace, path):
    assert workspace.resolve(path) == workspace.root / path
    assert workspace.resolve(str(workspace.root / path)) == workspace.root / path


def test_resolves_links_that_stay_inside(linked):
    assert linked.relative(linked.resolve("up/work/code/app.py")) == "src/app.py"


@pytest.mark.parametrize("path", ["..", "../work2/x", "src/../../x", "up/outside.txt", "new", "/"])
def test_refuses_paths_that_leave(linked, path):
    with pytest.raises(StateAccessDeniedError, match="outside"):
        linked.resolve(path)


@pytest.mark.parametrize(
    "path",
    [
        *(".git", ".GIT/config", "src/../.git/hooks/x", "vendor/lib/.git", "git/config"),
        *(".GitHub/WorkFlows/x.yml", ".github//./workflows", "hub/workflows/x.yml"),
        *(".git. /config", ".g\u200cit/config", "GIT~1/config", ".git::$INDEX_ALLOCATION/x"),
        *(".github\\workflows\\x.yml", ".github/wor\u212aflows/x", ".stateward/state.db"),
    ],
)
def test_refuses_protected_places_in_any_spelling(linked, path):
    with pytest.raises(StateAccessDeniedError, match="protected"):
        linked.resolve(path)


def test_protects_the_target_of_a_protected_link(tmp_path):
    (tmp_path / "meta/workflows").mkdir(parents=True)
    (tmp_path / ".github").symlink_to("meta")
    with pytest.raises(StateAccessDeniedError, match="protected"):
        Workspace(tmp_path).resolve("meta/workflows/ci.yml")


@pytest.mark.parametrize(
    "path", ["a\0", "\ud800", "a" * 300, "a/" * 3000, "loop", "app/x"], ids=range(6)
)
def test_refuses_what_is_no_path(linked, path):
    with pytest.raises(InvalidInputError):
        linked.resolve(path)


@given(
    st.lists(
        st.sampled_from(
            ["up", "git", "hub", "new", "code", "loop", "..", ".", "work", "workflows", "x"]
        ),
        max_size=6,
    )
)
def test_whatever_is_allowed_is_inside_and_unprotected(tmp_path_factory, parts):
    root = tmp_path_factory.mktemp("paths").resolve() / "work"
    root.mkdir()
    for name, target in {"up": "..", "git": ".git", "hub": ".github", "loop": "loop"}.items():
        (root / name).symlink_to(target)
    try:
        path = Workspace(root).resolve("/".join(parts))
    except (StateAccessDeniedError, InvalidInputError):
        return
    assert path.resolve() == path
    assert path.is_relative_to(root)
    assert ".git" not in path.parts
    assert ".github/workflows" not in str(path)


def test_lists_only_what_may_be_read(linked):
    os.mkfifo(linked.root / "pipe")
    (linked.root / "secret").symlink_to("../outside.txt")
    assert list(linked.files()) == ["app", "src/app.py"]
    assert list(linked.files("src/app.py")) == ["src/app.py"]
    with pytest.raises(StateAccessDeniedError, match="neither"):
        linked.resolve("pipe")
