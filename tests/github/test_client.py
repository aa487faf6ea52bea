from email.utils import formatdate

import pytest
from support.fake_github import FakeGitHub, Reply, SkippingClock
from support.gitea import new_repository
from support.tools import free_port

from stateward import EffectNotDoneError
from stateward._observe import notify
from stateward._util import connections
from stateward.errors import (
    InvalidInputError,
    StateAccessDeniedError,
    StateConflictError,
    StateNotFoundError,
    StateServiceUnavailableError,
)
from stateward.github.client import GitHubClient, RateLimitedError

ISSUES = "/repos/octo/app/issues"


def test_pages_through_a_real_server(monkeypatch):
    repo = new_repository()
    for number in range(5):
        repo.issue(f"issue {number}")
    for name, value in repo.environment().items():
        monkeypatch.setenv(name, value)
    with GitHubClient.from_environment() as client:
        issues = client.paginate(f"/repos/{client.repository}/issues", {"limit": 2})
        assert sorted(issue["number"] for issue in issues) == [1, 2, 3, 4, 5]


def test_a_page_is_fetched_only_when_needed(github):
    client = github.client()
    for number in range(5):
        client.post(ISSUES, {"title": str(number)})
    github.requests.clear()
    issues = client.paginate(ISSUES, {"per_page": 2})
    assert [next(issues)["number"] for _ in range(2)] == [5, 4]
    assert len(github.requests) == 1
    assert [issue["number"] for issue in issues] == [3, 2, 1]


def test_the_primary_limit_is_waited_out_until_its_reset(github):
    github.hourly_limit = 1
    client = github.client(max_wait=4000)
    client.get(ISSUES)
    assert client.get(ISSUES) == []
    assert [request.status for request in github.requests] == [200, 403, 200]
    assert 3400 < github.clock.skipped < 3603


def test_a_wait_past_the_callers_patience_is_an_error_at_once(github):
    github.hourly_limit = 0
    with pytest.raises(RateLimitedError, match="Try again in 3") as raised:
        github.client().get(ISSUES)
    assert raised.value.retry_after > 3400
    assert github.clock.skipped == 0


def test_a_post_refused_by_the_secondary_limit_is_sent_again(github):
    github.creation_limits = {60: 1}
    client = github.client()
    assert [client.post(ISSUES, {"title": "x"})["number"] for _ in range(2)] == [1, 2]
    assert [request.status for request in github.requests] == [201, 403, 201]


@pytest.mark.parametrize(
    ("reply", "wait"),
    [
        (Reply(429, "slow down", {"Retry-After": 7}), 7),
        (Reply(503, "busy", {"Retry-After": 9}), 9),
        (Reply(403, "You have exceeded a secondary rate limit"), 60),
        (Reply(422, {"errors": [{"code": "abuse", "message": "was submitted too quickly"}]}), 60),
    ],
)
def test_it_waits_as_long_as_asked(github, reply, wait):
    github.fail("GET", reply=reply)
    assert github.client().get(ISSUES) == []
    assert github.clock.skipped == wait


def test_retry_after_may_be_a_date(github):
    date = formatdate(github.clock.now() + 150, usegmt=True)
    github.fail("GET", reply=Reply(429, "slow down", {"Retry-After": date}))
    assert github.client().get(ISSUES) == []
    assert 90 < github.clock.skipped <= 150


@pytest.mark.parametrize("reply", [None, Reply(502, "Bad Gateway")], ids=["cut", "502"])
def test_only_reads_are_retried_when_the_outcome_is_unknown(github, reply):
    client = github.client()
    github.fail("POST", reply=reply, after=True)
    with pytest.raises(StateServiceUnavailableError):
        client.post(ISSUES, {"title": "once"})
    github.fail("GET", reply=reply, times=3)
    assert [issue["title"] for issue in client.get(ISSUES)] == ["once"]
    github.fail("GET", reply=reply, times=4)
    with pytest.raises(StateServiceUnavailableError):
        client.get(ISSUES)


def test_a_server_that_is_down_is_unavailable():
    client = GitHubClient("x", api_url=f"http://127.0.0.1:{free_port()}", clock=SkippingClock())
    with pytest.raises(StateServiceUnavailableError, match="ConnectError"):
        client.post(ISSUES, {"title": "x"})


def test_the_token_follows_no_redirect_and_no_link_to_another_server(github):
    with FakeGitHub() as other:
        other.route("GET", "/file", rest=False)(lambda request: b"content")
        github.fail("GET", reply=Reply(302, headers={"Location": f"{other.url}/file?sig=1"}))
        assert github.client().download(ISSUES, max_bytes=10) == b"content"
        github.fail("GET", reply=Reply(200, [1], {"Link": f'<{other.url}/file>; rel="next"'}))
        with pytest.raises(StateAccessDeniedError, match="is not sent to"):
            list(github.client().paginate(ISSUES))
        assert [request.bearer for request in other.requests] == [""]


def test_a_renamed_private_repository_is_named_as_the_cause(github):
    github.fail("GET", reply=Reply(301, headers={"Location": f"{github.url}/repos/o/new/issues"}))
    with pytest.raises(StateAccessDeniedError, match="renamed"):
        github.client().get(ISSUES)


def test_a_download_past_its_limit_is_refused(github):
    github.fail("GET", reply=Reply(200, b"x" * 11))
    with pytest.raises(InvalidInputError, match="more than 10 bytes"):
        github.client().download(ISSUES, max_bytes=10)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (401, StateAccessDeniedError),
        (404, StateNotFoundError),
        (409, StateConflictError),
        (422, InvalidInputError),
    ],
)
def test_a_refusal_gives_its_reason_but_no_secret(github, status, error):
    token = github.token()
    github.fail("GET", reply=Reply(status, f"No, {token}"))
    with pytest.raises(error, match=rf"issues answered {status}: No, \*\*\*\.$"):
        github.client(token).get(ISSUES, {"sig": "secret"})


def test_a_missing_permission_is_named(github):
    client = github.client(github.token(permissions={"issues": "read"}))
    with pytest.raises(StateAccessDeniedError, match="`issues: write`"):
        client.post(ISSUES, {"title": "x"})


def test_bad_settings_are_named_without_showing_them(github):
    with pytest.raises(StateAccessDeniedError, match="GITHUB_TOKEN is not set"):
        GitHubClient.from_environment()
    for url in ("api.github.com", "https://me:secret@localhost", "http://host:port", ""):
        with pytest.raises(InvalidInputError, match="GITHUB_API_URL must"):
            GitHubClient("x", api_url=url)
    with pytest.raises(InvalidInputError, match=r"^The GitHub token holds a line break"):
        github.client("sec\nret").get(ISSUES)
    assert github.client(f" {github.token()}\r\n").get(ISSUES) == []


def test_text_that_is_not_unicode_is_refused_before_it_is_sent(github):
    with pytest.raises(InvalidInputError, match="cannot be sent"):
        github.client().post(ISSUES, {"title": "\ud800"})
    assert github.requests == []


@pytest.mark.parametrize("key", ["", "artifacts"])
@pytest.mark.parametrize("body", [b"<html>", b"", {"message": "hello"}], ids=str)
def test_a_page_that_is_not_the_api_is_no_empty_list(github, body, key):
    github.fail("GET", reply=Reply(200, body))
    with pytest.raises(StateServiceUnavailableError, match="Is that GitHub's API"):
        list(github.client().paginate(ISSUES, key=key))


def test_a_signed_url_reaches_no_log(github, caplog):
    caplog.set_level("INFO")
    github.route("GET", "/file", rest=False, authenticate=False)(lambda request: b"content")
    github.fail("GET", reply=Reply(302, headers={"Location": "/file?se=1&sig=hunter2"}))
    assert github.client().download(f"{ISSUES}?state=all", max_bytes=10) == b"content"
    assert "/file" in caplog.text
    assert "state=all" in caplog.text
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ALL_PROXY", "socks://me:hunter2@127.0.0.1:1"),
        ("HTTPS_PROXY", "http://me:hunter2@127.0.0.1:port"),
        ("SSL_CERT_FILE", "absent.pem"),
    ],
)
def test_a_setting_that_httpx_refuses_is_named(github, monkeypatch, name, value):
    monkeypatch.delenv(name.lower(), raising=False)
    monkeypatch.setenv(name, value)
    connections._trusted_authorities.cache_clear()
    with pytest.raises(InvalidInputError, match=name) as refusal:
        github.client()
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(EffectNotDoneError, match=name):
        notify.post(github.url, "paused", "text", timeout=1)


def test_a_huge_refusal_is_cut_short(github):
    github.fail("GET", reply=Reply(404, b"x" * 5_000_000))
    assert len(github.client().request("GET", ISSUES, allow={404}).content) < 2_000_000


@pytest.mark.parametrize(
    ("method", "path", "body", "problem"),
    [
        ("POST", ISSUES, {"body": "x"}, "'title' is a required"),
        ("POST", ISSUES, {"title": "x", "lables": []}, "unknown property lables"),
        ("GET", f"{ISSUES}?state=any", None, "state cannot be"),
        ("GET", f"{ISSUES}/one", None, "issue_number cannot be"),
    ],
)
def test_the_fake_refuses_what_the_description_forbids(github, method, path, body, problem):
    with pytest.raises(InvalidInputError):
        github.client().request(method, path, json=body)
    assert problem in github.violations.pop()
