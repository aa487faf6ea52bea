import pytest
from support.proxy import Proxy
from support.servers import use

import stateward
from stateward.errors import EncryptionKeyError, InvalidInputError, StateServiceUnavailableError
from stateward.log.kms import KmsKey

DATA_KEY = bytes(range(32))


@pytest.fixture(autouse=True)
def moto(monkeypatch):
    return use("s3", monkeypatch)


@pytest.fixture
def arn(moto):
    return moto.client("kms").create_key()["KeyMetadata"]["Arn"]


def test_every_spelling_names_the_same_key(moto, arn):
    key_id = arn.rpartition("/")[2]
    moto.client("kms").create_alias(AliasName=f"alias/{key_id}", TargetKeyId=key_id)
    wrapped = KmsKey(arn).wrap(DATA_KEY, "store")
    assert DATA_KEY not in wrapped
    for name in (f"{arn}\n", f"alias/{key_id}", f"awskms:{key_id}", f"awskms:///{arn}"):
        assert KmsKey(name).unwrap(wrapped, "store") == DATA_KEY


def test_what_it_did_not_wrap_is_none(moto, arn):
    key = KmsKey(arn)
    wrapped = key.wrap(DATA_KEY, "store")
    assert key.unwrap(wrapped, "another store") is None
    assert key.unwrap(bytes(60), "store") is None


def test_a_key_that_does_not_exist_is_refused():
    with pytest.raises(EncryptionKeyError, match="alias/absent"):
        KmsKey("alias/absent").wrap(DATA_KEY, "store")


def test_an_alias_needs_a_region(monkeypatch):
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(InvalidInputError, match="AWS_REGION"):
        KmsKey("alias/state").wrap(DATA_KEY, "store")


def test_an_outage_is_not_a_wrong_key(moto, arn, monkeypatch):
    with Proxy(moto.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_KMS", f"http://127.0.0.1:{proxy.port}")
        key = KmsKey(arn)
        wrapped = key.wrap(DATA_KEY, "store")
        proxy.partition()
        with pytest.raises(StateServiceUnavailableError):
            key.unwrap(wrapped, "store")
        proxy.heal()
        assert key.unwrap(wrapped, "store") == DATA_KEY


def test_a_store_is_sealed_under_it(moto, arn, monkeypatch, tmp_path):
    config = tmp_path / "stateward.yml"
    config.write_text('state_persistence: {encryption: {enabled: true, kms_key: "${KEY}"}}')
    monkeypatch.setenv("KEY", arn)
    with stateward.open("sqlite:///state.db", config=config) as state:
        state.memory.put("key", "plain words", source="test")
    assert b"plain words" not in (tmp_path / "state.db").read_bytes()
    with stateward.open("sqlite:///state.db", config=config) as state:
        assert state.memory.release_state_for_use("key").value == "plain words"
    monkeypatch.setenv("KEY", "a local key that is long enough")
    with (
        stateward.open("sqlite:///state.db", config=config) as state,
        pytest.raises(EncryptionKeyError),
    ):
        state.memory.release_state_for_use("key")
