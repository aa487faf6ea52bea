"""What a replay does to the working folder, and to the job round it."""

import os
import shutil
from pathlib import Path

import pytest
from support.cli import cli
from support.git import commit, git
from support.steps import AS_SOMEONE, WAIT, follow, go_to_another_machine, lines, step

pytestmark = pytest.mark.usefixtures("store")


def clone(monkeypatch):
    git("..", "clone", "--quiet", "work", "fresh")
    go_to_another_machine(monkeypatch, "../fresh")


@pytest.mark.parametrize("file", ["src/app.py", "src/new.py"])
def test_newer_work_pauses_the_run_until_it_is_moved(file):
    commit(".", {"src/app.py": "first\n"})
    edit = ("edit", "echo second >> src/app.py", "--path", "src")
    step(*edit)
    Path(file).write_text("mine\n")
    assert repr(file) in step(*edit, status=75).stderr
    assert lines(file) == ["mine"]
    git(".", "stash", "--include-untracked")
    step(*edit)
    assert lines("src/app.py") == ["first", "second"]


def test_newer_work_can_be_kept():
    edit = ("edit", "mkdir out; echo 1 | tee out/a out/b", "--path", "out")
    step(*edit)
    Path("out/a").write_text("mine")
    os.remove("out/b")
    follow(step(*edit, status=75), "--accept")
    step(*edit)
    assert (lines("out/a"), lines("out/b")) == (["mine"], ["1"])


def test_a_redo_can_go_back_over_the_files_of_forgotten_steps():
    for _ in range(2):
        step("one", "echo 1 > out", "--path", "out")
        step("two", "echo 2 >> out; echo x >> ran", "--path", "out")
        cli("resolve", "r", "--redo", "two")
    assert (lines("out"), lines("ran")) == (["1", "2"], ["x", "x"])


def test_a_step_that_succeeded_at_its_second_try_is_replayed_in_a_fresh_clone(monkeypatch):
    commit(".", {"a": "0\n"})
    edit = ("edit", "echo x >> a; [ $(wc -l < a) = 3 ]", "--path", "a")
    step(*edit, status=1)
    step(*edit)
    clone(monkeypatch)
    step(*edit)
    assert lines("a") == ["0", "x", "x"]


def test_an_interrupted_step_keeps_its_own_newer_files(start):
    prepare = ("prepare", "mkdir out; touch out/todo", "--path", "out")
    script = f"[ -e out/done ] && exec ls out; trap 'exit 1' TERM; echo ready; {WAIT}"
    work = ("work", script, "--path", "out", "--every", "1h")
    step(*prepare)
    running = start(*work)
    running.terminate()
    running.wait()
    os.rename("out/todo", "out/done")
    step(*prepare)
    assert step(*work).stdout == "done\n"


def test_ignored_files_are_saved_only_when_they_are_named(store, monkeypatch):
    commit(".", {".gitignore": ".env\nbuilt/\ndist/*\n!.gitkeep\n", "dist/.gitkeep": ""})
    script = (
        "mkdir -p built src venv; echo '*' > venv/.gitignore; touch built/a dist/a src/a venv/a"
    )
    Path("src").mkdir()
    Path("src/.env").write_text("not-for-the-store")
    every = ("all", script, "--path", ".")
    named = ("named", "true", "--path=built", "--path=dist", "--path=venv")
    assert "src/.env" in step(*every).stderr
    step(*named)
    assert b"not-for-the-store" not in store()
    Path("built/cache").touch()
    step(*every)
    step(*named)
    assert Path("src/.env").exists() and Path("built/cache").exists()
    clone(monkeypatch)
    step(*every)
    assert [str(path) for path in Path().glob("*/a")] == ["src/a"]
    step(*named)
    assert len(list(Path().glob("*/a"))) == 4


def test_a_nested_checkout_comes_back_without_its_credentials(store):
    commit("../inner", {"b": "b"})
    commit("../dependency", {"a": "a"})
    git("../dependency", "-c", "protocol.file.allow=always", "submodule", "add", "../inner")
    commit("../dependency", {})
    commit(".", {"app": ""})
    script = """git -c protocol.file.allow=always clone -q --recursive ../dependency deps/d
        cd deps/d; git config http.extraheader "$(cat ../../../word)"
        git remote set-url origin "https://me:$(cat ../../../word)@example.invalid/d" """
    Path("../word").write_text("open-sesame")
    fetch = ("fetch", script, "--path", "deps")
    step(*fetch)
    assert b"open-sesame" not in store()
    Path("deps/d/a").touch()
    git("deps/d", "status")
    step(*fetch)
    assert git("deps/d", "config", "http.extraheader") == "open-sesame"
    shutil.rmtree("deps")
    step(*fetch)
    assert git("deps/d", "rev-parse", "HEAD") == git("../dependency", "rev-parse", "HEAD")
    assert git("deps/d/inner", "rev-parse", "HEAD") == git("../inner", "rev-parse", "HEAD")
    assert git("deps/d", "status", "--porcelain") == ""
    assert git("deps/d", "remote", "get-url", "origin") == "https://example.invalid/d"
    commit("deps/d", {"mine": ""})
    git("deps/d", "rm", "mine")
    assert "refs/heads/main" in step(*fetch, status=75).stderr


def test_a_commit_comes_back_in_a_fresh_clone_if_the_git_folder_is_named(monkeypatch):
    commit(".", {"a": "old"})
    git(".", "gc", "--quiet")
    fix = ("fix", f"echo new > a; {AS_SOMEONE} commit -qam Fix", "--path=.", "--path=.git")
    step(*fix)
    made = git(".", "rev-parse", "HEAD")
    git("..", "clone", "--quiet", "work", "fresh")
    git("../fresh", "reset", "--hard", "HEAD~")
    go_to_another_machine(monkeypatch, "../fresh")
    step(*fix)
    assert (git(".", "rev-parse", "HEAD"), git(".", "status", "--porcelain")) == (made, "")
    assert git(".", "remote") == "origin"


@pytest.mark.parametrize("variable", ["GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH"])
def test_what_a_step_gave_to_actions_is_replayed(variable, monkeypatch):
    for job in ("first", "second"):
        Path(job).write_text(f"job={job}\n")
        monkeypatch.setenv(variable, job)
        step("version", f'echo "version=$$" >> "${variable}"')
    assert lines("second") == ["job=second", lines("first")[1]]


class TestFromAReadOnlyJob:
    @pytest.fixture
    def propose(self, monkeypatch):
        def propose(*arguments):
            with monkeypatch.context() as job:
                job.setenv("STATEWARD_PROPOSALS", os.path.abspath("../proposals"))
                step(*arguments)
            cli("apply", "../proposals")

        return propose

    @pytest.mark.parametrize("variable", ["GITHUB_ENV", "GITHUB_PATH"])
    def test_the_environment_reaches_no_trusted_job(self, variable, propose, monkeypatch):
        monkeypatch.setenv(variable, "given")
        setup = ("setup", f"echo A=b >> ${variable}")
        propose(*setup)
        os.remove("given")
        cli("gc", "--older-than=0")
        paused = step(*setup, status=75)
        assert variable in paused.stderr
        follow(paused, "--accept")
        step(*setup)
        assert lines("given") == []
        propose(*setup)
        assert lines("given") == ["A=b"]

    def test_a_trusted_jobs_secret_is_not_filled_in(self, propose, monkeypatch):
        monkeypatch.setenv("API_TOKEN", "read-only-4711")
        write = ("write", "echo $API_TOKEN > page", "--path", "page")
        propose(*write)
        os.remove("page")
        monkeypatch.setenv("API_TOKEN", "may-write-0815")
        assert "API_TOKEN" in step(*write, status=75).stderr
        assert not Path("page").exists()

    def test_hooks_and_commands_reach_no_trusted_job(self, propose):
        script = """git init -q dep; cd dep; git config core.pager ./mine
            mkdir -p .git/hooks; echo true > .git/hooks/pre-commit"""
        propose("fetch", script, "--path", "dep")
        shutil.rmtree("dep")
        step("fetch", script, "--path", "dep")
        assert "pager" not in git("dep", "config", "--local", "--list")
        assert not Path("dep/.git/hooks").exists()


@pytest.mark.parametrize("text", ["echo $TARGET", "echo ${TARGET:-x}", "printenv TARGET"])
def test_a_step_is_not_replayed_for_another_value_of_its_variable(text, monkeypatch):
    monkeypatch.setenv("TARGET", "staging")
    step("deploy", text)
    monkeypatch.setenv("UNRELATED", "1")
    assert "already done" in step("deploy", text).stderr
    monkeypatch.setenv("TARGET", "production")
    assert step("deploy", text, status=75).stdout == ""


def test_a_step_is_not_replayed_for_another_folder(monkeypatch):
    commit(".", {"a/x": "a", "b/x": "b"})
    monkeypatch.chdir("a")
    step("show", "cat x")
    monkeypatch.chdir("../b")
    assert step("show", "cat x", status=75).stdout == ""
