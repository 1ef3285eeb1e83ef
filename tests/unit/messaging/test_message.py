import pytest

from eg_proxies.messaging.message import Message, is_work


def test_a_message_that_we_make_reads_back():
    cell = Message.make("shell", "execute_request", {"code": "'é'"})
    reply = Message.make("iopub", "status", {}, parent=cell.header)
    assert Message.read("iopub", reply.frames) == reply
    assert (cell.is_cell, cell.field("code"), reply.is_cell, reply.parent_id) == (True, "'é'", False, cell.id)


def test_other_kernels_spellings_of_nothing_are_read():
    message = Message.read("iopub", [b"{}", b"[]", b"{}", b"null"])
    assert (message.parent_id, message.kind, message.field("code")) == ("", "", None)


@pytest.mark.parametrize("frames", [[], [b"{}"], [b"{}"] * 3, [b"[1]"] * 4, [b"\xff"] * 4, [b"[" * 100_000] * 4])
def test_anything_else_is_a_value_error(frames):
    with pytest.raises(ValueError):
        Message.read("shell", frames)


@pytest.mark.parametrize("kind", ["execute_request", "input_reply", "comm_msg", "complete_request"])
def test_cells_and_widgets_are_work(kind):
    assert is_work({"msg_type": kind})


@pytest.mark.parametrize("kind", ["kernel_info_request", "usage_request", "comm_info_request", "history_request", []])
def test_what_an_open_tab_sends_by_itself_is_not(kind):
    assert not is_work({"msg_type": kind})


def test_a_header_that_is_too_deep_to_be_written_again_is_refused_and_a_wide_one_is_not():
    assert Message.read("shell", [b'{"x":[%b[]]}' % (b"[]," * 500), b"{}", b"{}", b"{}"])
    with pytest.raises(ValueError, match="levels deep"):
        Message.read("shell", [b'{"x":%b}' % (b"[" * 500 + b"]" * 500), b"{}", b"{}", b"{}"])
