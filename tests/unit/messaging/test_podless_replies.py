import pytest

from eg_proxies.messaging.message import Message
from eg_proxies.messaging.synthetic_replies import reply_content

INFO = {"language_info": {"name": "R"}}


@pytest.mark.parametrize(
    ("kind", "content", "expected"),
    [
        ("kernel_info", {}, {"status": "ok"} | INFO),
        ("comm_info", {}, {"status": "ok", "comms": {}}),
        ("complete", {"cursor_pos": 3}, {"status": "ok", "matches": [], "cursor_start": 3, "cursor_end": 3}),
        ("interrupt", {}, {"status": "ok"}),
        ("inspect", {}, {"found": True, "data": {"text/plain": "This kernel is asleep. Run any cell to wake it."}}),
        ("create_subshell", {}, {"status": "ok"}),
        ("usage", {}, {"status": "error", "ename": "KernelSuspended"}),
    ],
)
def test_every_request_to_a_kernel_with_no_pod_gets_its_reply(kind, content, expected):
    request = Message.make("shell", f"{kind}_request", content)
    assert reply_content(request, INFO, asleep=True).items() >= expected.items()


def test_a_kernel_that_never_answered_still_has_a_protocol_version():
    assert reply_content(Message.make("shell", "kernel_info_request", {}), {}, asleep=True)["protocol_version"] == "5.3"
