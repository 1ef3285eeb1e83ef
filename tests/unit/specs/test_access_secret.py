import base64
import json

import pytest

from eg_proxies.kube.api import ApiError
from eg_proxies.model.errors import Refusal
from eg_proxies.specs import access_secret
from eg_proxies.specs.access_secret import with_secret

from ..commands import cli

NAMED = {"EG_NAMESPACE": "site", "EG_PROXIES_ACCESS_SECRET": "ours"}
KEY, ADMIN = "EG_PROXIES_USER_SIGNING_KEY", "EG_PROXIES_ADMIN_TOKEN"


def secret(key=b"the-key\n", admin=b"the-admins"):
    data = {"user-signing-key": key, "admin-token": admin}
    return {"data": {name: base64.b64encode(value).decode() for name, value in data.items()}}


@pytest.fixture
def replies(monkeypatch):
    """What the API server answers, in turn. The last is repeated."""

    class Api:
        async def get(self, path):
            assert path == "/api/v1/namespaces/site/secrets/ours"
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
            if isinstance(reply, ApiError):
                raise reply
            return reply

        def close(self):
            pass

    replies = []
    monkeypatch.setattr(access_secret, "Api", Api)
    yield replies
    access_secret._read.cache_clear()


def test_it_fills_what_the_operator_has_not_set_and_waits_out_a_passing_fault(replies):
    assert with_secret({}, {}) == {}
    replies += [ApiError(503, "starting"), secret()]
    assert with_secret({}, NAMED | {KEY: " "}) == NAMED | {KEY: "the-key", ADMIN: "the-admins"}
    assert with_secret({}, NAMED | {ADMIN: "older"})[ADMIN] == "older"


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (None, "does not exist"),
        ({}, "user-signing-key is missing"),
        (secret(key=b" \n"), "user-signing-key is missing"),
        (secret(admin=b"\xff\x00"), "admin-token is missing, or is not one line"),
        (ApiError(403, "forbidden"), "cannot be read: forbidden"),
        (ApiError(0, "no reply"), "does not answer"),
    ],
)
def test_one_that_cannot_be_used_is_refused(replies, monkeypatch, reply, words):
    if isinstance(reply, ApiError) and reply.retryable:
        monkeypatch.setattr(access_secret, "PATIENCE", 0.01)
    replies.append(reply)
    with pytest.raises(Refusal, match=f"Secret ours in namespace site.*{words}"):
        with_secret({}, NAMED)


@pytest.mark.parametrize(("env", "hidden"), [({}, []), ({ADMIN: "the-admins"}, []), ({KEY: "older"}, [KEY])])
def test_doctor_names_a_variable_that_hides_it(replies, env, hidden):
    replies.append(secret())
    printed = cli("doctor", "--json", **NAMED, **env).stdout
    found = [each["detail"].partition(",")[0] for each in json.loads(printed) if each["subject"] == "access_secret"]
    assert (found, "the-key" in printed) == (hidden, False)
