"""Who a request's tokens prove it to be from, and what that caller may do."""

import time

import pytest
from eglab.signing import KEY, token_of
from hypothesis import given
from hypothesis import strategies as st

from eg_proxies.config.access import Access, Action, Role, decide
from eg_proxies.config.precedence import resolve_access

from ..commands import cli

ADMIN, SHARED = "an-operators-own-token", "everyones"


def gateway(shared="", lists=True, **settings):
    return Access(resolve_access({"admin_token": ADMIN, **settings}, {}), shared, lists)


def allowed(caller, owner="bo"):
    return {action.name for action in Action if not decide(caller, action, owner)} - {"NOTHING"}


@pytest.mark.parametrize(
    ("access", "token", "actions"),
    [
        (gateway(user_signing_key=KEY), token_of("ada"), "READ_METRICS ENTER LIST"),
        (gateway(user_signing_key=KEY, lists=False), token_of("bo"), "READ_METRICS ENTER LIST USE SEE"),
        (gateway(user_signing_key=KEY), token_of("Bo"), "READ_METRICS ENTER LIST"),
        (gateway(SHARED, user_signing_key=KEY), SHARED, "READ_METRICS"),
        (gateway(SHARED, user_signing_key=KEY, trust_clients=True), SHARED, "READ_METRICS"),
        (gateway(user_signing_key=KEY), "", ""),
        (gateway(), "", "READ_METRICS ENTER USE"),
        (gateway(), token_of("bo"), "READ_METRICS ENTER USE"),
        (gateway(SHARED), SHARED, "READ_METRICS ENTER USE"),
        (gateway(SHARED, trust_clients=True), "wrong", ""),
        (gateway(trust_clients=True), "", "READ_METRICS ENTER USE LIST SEE SEE_ALL"),
        (gateway(trust_clients=True, lists=False), "", "READ_METRICS ENTER USE"),
        (gateway(ADMIN), ADMIN, "READ_METRICS ENTER USE"),
        (gateway(user_signing_key=12345), "", ""),
        (gateway(user_signing_key=KEY, lists=False), ADMIN, "READ_METRICS ENTER USE LIST SEE SEE_ALL OPERATE"),
    ],
)
def test_what_each_caller_may_do(access, token, actions):
    assert allowed(access.identify(token)) == set(actions.split())


def test_a_route_that_declares_nothing_serves_not_even_the_admin():
    assert decide(gateway().identify(ADMIN), None).status == 403


@pytest.mark.parametrize(
    ("token", "why"),
    [
        (token_of("ada", exp=1), "has expired"),
        (token_of("ada", exp=None), '"exp"'),
        (token_of("ada", exp="never"), "not a user's token"),
        (token_of("ada", nbf=2**40), "not yet valid"),
        (token_of("ada", aud="another service"), "not a user's token"),
        (token_of("ada", "another key"), "was not signed with this gateway's"),
        (token_of("ada", algorithm="none"), "not a user's token"),
        (token_of("ada", algorithm="HS512"), "not a user's token"),
        (token_of(None), '"sub"'),
        (token_of(7), "not a user's token"),
        (token_of(" "), "names a user that is empty"),
        (token_of("a" * 257), "more than 256"),
        ("a" * 100_000, "more than 8192"),
        (SHARED, "in place of the shared one and KERNEL_USER_SIGNATURE"),
        ("", "in place of the shared one and KERNEL_USER_SIGNATURE"),
    ],
    ids=lambda value: value[:20] if " " in value else "token",
)
def test_a_bad_token_is_told_why_and_what_to_do(token, why):
    refusal = decide(gateway(user_signing_key=KEY).identify(token), Action.ENTER)
    assert (refusal.status, why in str(refusal), "eg-proxies token USER" in str(refusal)) == (401, True, True)


def test_a_hub_whose_clock_is_ahead_is_believed():
    assert gateway(user_signing_key=KEY).identify(token_of("ada", iat=int(time.time()) + 60)).name == "ada"


@given(st.lists(st.text(), min_size=1, max_size=3).map(".".join))
def test_no_text_passes_for_a_token(text):
    assert gateway(user_signing_key=KEY).identify(text).role is Role.STRANGER


@pytest.mark.parametrize("user", ["ada", "李明", "o'brien@example.org", "Ada Lovelace"])
def test_the_command_prints_a_token_that_the_gateway_takes(user):
    printed = cli("token", user, "--expires", "2 hours", EG_PROXIES_USER_SIGNING_KEY=f"{KEY}\n").stdout
    assert gateway(user_signing_key=KEY).identify(printed.removesuffix("\n")).name == user


@pytest.mark.parametrize(
    ("arguments", "key", "why"),
    [
        (["ada"], "", "No user_signing_key is set here"),
        ([" "], KEY, "The username is empty"),
        (["ada", "--expires", "never"], KEY, "Every token expires"),
        *((["ada", "--expires", typed], KEY, f"--expires '{typed}'") for typed in ("soon", "90", "6M", "-1d", "")),
    ],
)
def test_the_command_refuses(arguments, key, why):
    result = cli("token", *arguments, EG_PROXIES_USER_SIGNING_KEY=key)
    assert (result.exit_code, result.stdout, why in result.stderr) == (1, "", True)
