import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from support.fake_github import Reply, SkippingClock
from support.gitea import Gitea, new_repository
from support.outages import eventually
from support.proxy import Proxy
from support.tools import wait_until

from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateIntegrityError,
    StateServiceUnavailableError,
)
from stateward.github.client import RateLimitedError
from stateward.log.backend import Backend
from stateward.stores import Note, github_issues, github_project
from stateward.stores.contract import StoreContract
from stateward.stores.github_issues import comments

URL = "github-issues://octo/app"
BOARD = "github-project://octo/app?project=7"


@pytest.fixture
def repo():
    return new_repository()


def on_gitea(repo, suffix="", token=None):
    return github_issues.connect(f"github-issues://{repo.name}{suffix}", repo.environment(token))


def on_fake(github, url=URL, token=None, **settings):
    module = github_project if url.startswith("github-project") else github_issues
    return module.connect(url, {**github.environment(token), **settings}, github.clock)


def read(store, stream="main"):
    return list(store.load(stream, 0, 10_000).commits)


def fill(store, count, stream="main"):
    for expected in range(count):
        store.save(stream, expected, b"%d" % expected)


class TestOnGitea(StoreContract):
    @pytest.fixture
    def connect(self, repo):
        return lambda: on_gitea(repo)


class TestWithABoardOnTheFake(StoreContract):
    @pytest.fixture
    def connect(self, github):
        return lambda: on_fake(github, BOARD)


def test_other_peoples_comments_are_ignored(repo):
    store, stranger = on_gitea(repo), repo.gitea.user()
    fill(store, 1)
    path = f"{repo.path}/issues/1/comments"
    stranger.client.post(path, {"body": comments.commit("main", 2, 1, b"forged", None)})
    stranger.client.post(path, {"body": "<!-- stateward-commit broken"})
    repo.client.post(path, {"body": "Looks fine to me."})
    store.save("main", 1, b"real")
    assert read(on_gitea(repo)) == [b"0", b"real"]


def test_a_second_writer_must_be_named_everywhere(repo):
    fill(on_gitea(repo), 1)
    user = repo.gitea.user()
    with pytest.raises(StateAccessDeniedError, match=rf"\?writers={user.name}"):
        on_gitea(repo, token=user.token).save("main", 1, b"1")
    assert len(repo.comments(1)) == 1
    named = f"/1?writers={user.name.upper()}"
    on_gitea(repo, named, user.token).save("main", 1, b"1")
    on_gitea(repo, named).save("main", 2, b"2")
    assert read(on_gitea(repo, named)) == [b"0", b"1", b"2"]
    with pytest.raises(StateIntegrityError, match=r"commit 2 of main.*writers"):
        read(on_gitea(repo))


def test_an_edit_is_refused_until_it_is_undone(repo):
    warm = on_gitea(repo)
    fill(warm, 3)
    comment = repo.comments(1)[1]
    path, body = f"{repo.path}/issues/comments/{comment['id']}", comment["body"]
    for edited in (body.replace("MQ==", "Mg=="), body + " ok", "never mind"):
        repo.client.patch(path, {"body": edited})
        for store in (warm, on_gitea(repo)):
            with pytest.raises(StateIntegrityError, match="edited"):
                read(store)
    repo.client.patch(path, {"body": body.replace("\n", "\r\n")})
    assert read(on_gitea(repo)) == [b"0", b"1", b"2"]


@pytest.mark.parametrize("victim", range(4), ids=["first", "a whole stream", "middle", "last"])
def test_a_deleted_comment_is_detected(repo, victim):
    store = on_gitea(repo)
    for stream, expected in (("main", 0), ("blob", 0), ("main", 1), ("main", 2)):
        store.save(stream, expected, b"data")
    repo.client.delete(f"{repo.path}/issues/comments/{repo.comments(1)[victim]['id']}")
    with pytest.raises(StateIntegrityError, match="deleted"):
        read(on_gitea(repo))


def test_trim_deletes_the_comments(repo):
    store = on_gitea(repo)
    fill(store, 4)
    store.trim("main", 2)
    store.trim("main", 3)
    assert [comments.parse(comment).data for comment in repo.comments(1)] == [b"3", b""]


def test_trimmed_streams_do_not_fill_the_issue(github, monkeypatch):
    monkeypatch.setattr(comments, "MAX_COMMIT_BYTES", 100)
    store = on_fake(github)
    for number in range(20):
        fill(store, 1, f"blob{number}")
        store.trim(f"blob{number}", 1)
    assert len(github.issues.comments) == 2
    cold = on_fake(github)
    assert [cold.load(f"blob{number}", 0, 1).floor for number in range(20)] == [1] * 20


def test_the_summary_is_readable_and_keeps_what_people_wrote(repo):
    number = repo.issue("State", "Ask the platform team.")["number"]
    with closing(on_gitea(repo, f"/{number}")) as store:
        store.save("a", 0, b".", Note("Start", "nightly", "running"))
        store.save("a", 1, b".", Note("Step\n\n@all #1 <b>", step="a|b\n@all"))
    with closing(on_gitea(repo, f"#{number}")) as store:
        store.save("a", 2, b".", Note("Pause", "nightly", "paused", checkpoint="3"))
    body = repo.client.get(f"{repo.path}/issues/{number}")["body"]
    assert body.startswith("Ask the platform team.")
    assert body.endswith("| `nightly` | `paused` | `a\\|b @all` | `3` |")
    text = {"Text": repo.comments(number)[1]["body"], "Mode": "comment"}
    page = repo.client.request("POST", "/markdown", json=text).text
    assert re.search("<code[^>]*>@all #1 &lt;b&gt;</code>", page)


def test_the_largest_commit_and_note_fit_a_comment(github):
    store, long = on_fake(github), "`|😀\ud800\x00>" * 20_000
    data = bytes(store.guarantees.max_commit_bytes)
    for number in range(22):
        store.save("x" * 200, number, data, Note(long, f"{number}{long}", *["😀" * 999] * 3))
    store.close()
    assert read(on_fake(github), "x" * 200) == [data] * 22
    assert all(request.status < 400 for request in github.requests)


def test_racing_creators_end_up_in_one_issue(github):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: fill(on_fake(github), 1, f"s{n}"), range(4)))
    assert len(on_fake(github).list("")) == 4
    assert [i["number"] for i in github.issues.issues["octo/app"] if i["state"] == "open"] == [1]


def test_a_writer_that_cannot_know_it_won_does_not_say_so(github):
    """Its rival won, and was trimmed and deleted, between its comment and its reading."""
    slow, rival = on_fake(github), on_fake(github)
    fill(slow, 1)
    rival.save("main", 1, b"rival")
    post = slow._issue.add

    def stall(body):
        number = post(body)
        github.fail("DELETE", f"/{number}", Reply(204))
        rival.trim("main", 2)
        return number

    slow._issue.add = stall
    with pytest.raises(StateServiceUnavailableError, match="Cannot tell"):
        slow.save("main", 1, b"slow")


@pytest.mark.parametrize("after", [False, True], ids=["lost request", "lost reply"])
@pytest.mark.parametrize("times", [1, 1000], ids=["once", "lasting"])
def test_a_fault_at_any_request_loses_and_doubles_nothing(github, after, times):
    for skip in range(21):
        url = f"{URL}{skip}"
        store, saved = on_fake(github, url), 0
        github.fail("*", times=times, skip=skip, after=after)
        try:
            for saved in range(2):
                store.save("main", saved, b"%d" % saved)
            saved = 2
            store.trim("main", 1)
        except StateServiceUnavailableError:
            pass
        github.heal()
        page = store.load("main", 0, 9)
        assert page.head in (saved, saved + 1)
        assert page.commits == [b"0", b"1"][page.floor : page.head]
        store.save("main", page.head, b"last")
        assert read(on_fake(github, url)) == [*page.commits, b"last"]
        store.close()


def test_on_a_bad_network_nothing_is_lost_or_overwritten(repo):
    direct = on_gitea(repo)
    fill(direct, 1)
    with Proxy(repo.gitea.port) as proxy:
        environment = {
            **repo.environment(),
            "GITHUB_API_URL": f"http://127.0.0.1:{proxy.port}/api/v1",
        }
        store, hasty = (
            github_issues.connect(
                f"github-issues://?timeout={timeout}", environment, SkippingClock()
            )
            for timeout in (60, 1)
        )
        proxy.drop_reply(b"POST ")
        with pytest.raises(StateServiceUnavailableError):
            store.save("main", 1, b"unacknowledged")
        with pytest.raises(StateConflictError):
            store.save("main", 1, b"unacknowledged")
        proxy.partition()
        with pytest.raises(StateServiceUnavailableError):
            read(store)
        proxy.heal()
        assert eventually(lambda: read(hasty)) == [b"0", b"unacknowledged"]
        proxy.hang()
        with pytest.raises(StateServiceUnavailableError):
            hasty.save("main", 2, b"late")
        direct.save("main", 2, b"first")
        proxy.heal()
        assert read(store) == [b"0", b"unacknowledged", b"first"]


def test_a_killed_server_keeps_all_that_it_acknowledged():
    with Gitea() as gitea, ThreadPoolExecutor(1) as pool:
        repo, acknowledged, done = gitea.repository(), [0], threading.Event()
        store = on_gitea(repo)

        def write():
            while not done.is_set():
                with suppress(StateServiceUnavailableError):
                    head = store.load("main", 0, 0).head
                    assert head >= acknowledged[0]
                    with suppress(StateConflictError):
                        store.save("main", head, b"%d" % head)
                        acknowledged[0] = head + 1

        writer = pool.submit(write)
        try:
            wait_until(lambda: acknowledged[0] > 3 or writer.done(), "writes")
            gitea.kill()
            before = acknowledged[0]
            gitea.start()
            wait_until(lambda: acknowledged[0] > before + 3 or writer.done(), "more writes")
        finally:
            done.set()
        writer.result()
        assert read(on_gitea(repo)) == [b"%d" % head for head in range(acknowledged[0])]


def test_a_paced_hour_stays_within_every_limit(github):
    store, head = on_fake(github), 0
    for _ in range(5000):
        github.clock.sleep(0.75)
        if not store.pace():
            assert store.load("run", head, 1).head == head
            store.save("run", head, b"steps")
            head += 1
    assert head > 300
    assert not [request for request in github.requests if request.status >= 400]
    assert len(read(on_fake(github), "run")) == head


def test_unpaced_writes_wait_for_the_minute_and_stop_for_the_hour(github, monkeypatch):
    monkeypatch.setattr("stateward.stores.github_issues.issue._CREATIONS", {60: 6, 3600: 14})
    github.creation_limits = {60: 8, 3600: 16}
    with pytest.raises(RateLimitedError, match="an hour"):
        fill(on_fake(github), 20)
    assert github.clock.skipped > 60
    assert not [request for request in github.requests if request.status >= 400]


@pytest.mark.parametrize("allowed", [0, 1], ids=["the write", "its reading back"])
def test_after_a_refusal_for_the_hour_nothing_more_is_asked(github, allowed):
    fill(store := on_fake(github), 1)
    github.hourly_limit = github._used + allowed
    with pytest.raises(StateServiceUnavailableError, match=r"Try again in \d{4} seconds"):
        Backend(store, github.clock).save("main", 1, b"second")
    assert [request.status for request in github.requests].count(403) == 1
    github.hourly_limit = 1000
    assert len(read(on_fake(github))) == 1 + allowed


def test_what_is_wrong_is_named(github):
    reader = on_fake(github, token=github.token(permissions={"issues": "read"}))
    assert read(reader) == []
    with pytest.raises(StateConflictError):
        on_fake(github).save("main", 1, b"x")
    assert github.issues.issues["octo/app"] == []
    with pytest.raises(StateAccessDeniedError, match="`issues: write`"):
        fill(reader, 1)
    with pytest.raises(StateAccessDeniedError, match="Check the store's URL"):
        read(on_fake(github, f"{URL}/99"))
    github.issues.max_comments = 2
    with pytest.raises(StateAccessDeniedError, match="is full"):
        fill(on_fake(github), 3)
    assert len(read(on_fake(github, "github-issues://"))) == 2


@pytest.mark.parametrize(
    "url", ["github-issues://octo", f"{URL}/x", f"{URL}?writer=me", "github-issues://me:secret@o/r"]
)
def test_a_bad_url_is_refused(github, url):
    with pytest.raises(InvalidInputError, match="names no issue") as raised:
        on_fake(github, url)
    assert "secret" not in str(raised.value)


def test_a_timeout_is_checked_as_a_servers_is(github):
    with pytest.raises(InvalidInputError, match="above 0"):
        on_fake(github, f"{URL}?timeout=0")


def test_an_issue_whose_author_is_gone_still_opens(github):
    with closing(on_fake(github)) as store:
        fill(store, 1)
    github.issues.issues["octo/app"][0]["user"] = None
    with closing(on_fake(github)) as store:
        assert read(store) == [b"0"]


class TestBoard:
    @pytest.mark.parametrize("project", ["7", "users/me/7", "https://github.com/orgs/o/projects/7"])
    def test_each_run_is_one_item(self, github, project):
        url = f"github-project://octo/app?project={project}"
        with closing(on_fake(github, url)) as store:
            store.save("a", 0, b".", Note("", "first", "running"))
            for number in range(1, 31):
                store.save("a", number, b".", Note("", step=f"step {number}"))
            store.save("b", 0, b".", Note("", "second", "running", "😀" * 999))
            store.save("a", 31, b".", Note("", checkpoint="2"))
        with closing(on_fake(github, url)) as store:
            store.save("a", 32, b".", Note("", "first", "finished"))
        assert github.projects.board() == [
            ("first", {"Run status": "finished", "Step": "step 30", "Last checkpoint": "2"}),
            ("second", {"Run status": "running", "Step": "😀" * 249 + "…"}),
        ]
        assert sum("/items/" in request.path for request in github.requests) < 30

    def test_a_board_out_of_reach_costs_one_warning_and_no_commit(self, github, caplog):
        own = github.token(permissions={"issues": "write"})
        with closing(on_fake(github, BOARD, own)) as store:
            for number in range(3):
                store.save("main", number, b".", Note("", "run", "running"))
        assert caplog.text.count("set STATEWARD_PROJECT_TOKEN") == 1
        with closing(on_fake(github, BOARD, own, STATEWARD_PROJECT_TOKEN=github.token())) as store:
            store.save("main", 3, b".", Note("", "run", "paused"))
        assert github.projects.board() == [("run", {"Run status": "paused"})]

    def test_a_lost_reply_makes_no_second_item(self, github):
        github.fail("POST", "/drafts", after=True)
        with closing(on_fake(github, BOARD)) as store:
            store.save("main", 0, b".", Note("", "run", "running"))
        assert github.projects.board() == [("run", {"Run status": "running"})]

    def test_an_item_without_content_is_passed_over(self, github):
        github.projects.items.append({"id": 0, "content_type": "DraftIssue", "content": None})
        with closing(on_fake(github, BOARD)) as store:
            store.save("main", 0, b".", Note("", "run", "running"))
        assert github.projects.items[1]["shown"] == {"Run status": "running"}

    def test_the_url_must_name_a_board(self, github):
        with pytest.raises(InvalidInputError, match="needs a board"):
            on_fake(github, "github-project://octo/app")


def test_a_deletion_between_two_pages_does_not_hide_the_winner(github, monkeypatch):
    def request(method, path, **options):
        if "page=2" in path and not deleted:
            deleted.append(rival._issue.delete(chat))
        return send(method, path, **options)

    github.creation_limits, deleted = {}, []
    with closing(on_fake(github)) as slow, closing(on_fake(github)) as rival:
        slow.save("main", 0, b"first")
        rival._issue.find()
        chat, *_ = (rival._issue.add("Hello") for _ in range(99))
        rival.save("main", 1, b"winner")
        send = slow._issue.client.request
        monkeypatch.setattr(slow._issue.client, "request", request)
        with pytest.raises(StateConflictError):
            slow.save("main", 1, b"loser")
        assert deleted
        assert read(slow) == [b"first", b"winner"]
