import traceback

import pytest
from support.servers import use

from stateward import stores
from stateward.errors import InvalidInputError
from stateward.stores import aws
from stateward.stores.address import Address


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://u:hunter/2@localhost/db", "percent-encoding"),
        ("postgresql://u:hunter#2@localhost/db", "percent-encoding"),
        ("postgresql://u:hunter2@localhost/db?sslmod=x", "sslmod"),
        ('postgresql://u:hunter2@localhost/db?schema=a"b', "schema"),
        ("postgresql://u:hunter2@localhost/db?pool_size=0", "pool_size"),
        ("postgresql:db", "no //"),
        ("redis://:hunter?2@localhost", "percent-encoding"),
        ("redis://:hunter2@localhost:port", "port"),
        ("redis://:hunter2@localhost/state", "database number"),
        ("redis://:hunter2@localhost?prefx=a", "prefix"),
        ("redis://:hunter2@localhost?prefix={a}", "braces"),
        ("redis://:hunter2@localhost?ca=x", "does not use TLS"),
        ("redis://:hunter2@[::1", "bracket"),
        ("redis://", "host"),
        ("etcd://u:hunter2@localhost?timeout=soon", "duration"),
        ("etcd://u:hunter2@localhost?timeout=0", "above 0"),
        ("etcd://u:hunter2@localhost?tls=maybe", "tls=true"),
        ("etcd://u:hunter2@localhost?ca=absent.pem", "no file"),
        ("etcd://u:hunter2@local host", "host"),
        ("s3://id:hunter2@bucket", "no credentials"),
        ("s3://localhost:9000/bucket", "endpoint"),
        ("s3://bucket/a/../b", "cannot be used"),
        ("s3://bucket?endpoint=localhost:9000", "https://HOST:PORT"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, cause, monkeypatch):
    if url.startswith("s3"):
        use("s3", monkeypatch)
    with pytest.raises(InvalidInputError, match=cause) as caught:
        stores.connect(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


def test_a_pasted_url_is_read_as_a_clean_one():
    address = Address("etcd://me:a+b%2Fc@One:1,[::1]/x/?TLS=No&Timeout=1m\r\n", "", ["tls"])
    assert (address.user, address.password, address.path) == ("me", "a+b/c", "x")
    assert address.endpoints(2379) == [("one", 1), ("::1", 2379)]
    assert (address.switch("tls", True), address.timeout) == (False, 60)
    assert address.explain("refused\n a+b/c.") == "refused ***"


def test_plain_http_to_another_machine_must_be_asked_for(monkeypatch):
    with pytest.raises(InvalidInputError, match="AWS_ALLOW_HTTP"):
        aws.endpoint("S3", "http://s3.example")  # It only reads the address.
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    assert aws.endpoint("S3", "http://s3.example/") == "http://s3.example"
