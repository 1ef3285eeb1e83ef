"""What passes between a notebook and a real kernel, and what happens at each limit."""

import json
import socket
import struct
import sys
import time
from contextlib import closing

import pytest
import websocket
from eglab.gateway import MANAGER
from eglab.kernelspecs import IPYKERNEL_7_IMAGE
from eglab.scenes import await_state, row
from eglab.waiting import until

MIB = 2**20
DISPLAY = "display({{'text/plain': 'x' * {}}}, raw=True)"
# An exiting ipykernel frees a large output that it has not copied, even in the middle of sending it, and waits only 1 s
# for the rest. These tests are about what the gateway does with an output that the kernel does send.
SEND_WHOLE = """
get_ipython().kernel.session.copy_threshold = 2**40
get_ipython().kernel.iopub_thread.socket.linger = -1
"""
ECHO = """
from comm import get_comm_manager
get_comm_manager().register_target("echo", lambda comm, opened: comm.send(buffers=opened["buffers"]))
"""
MEASURE = """
from comm import get_comm_manager
get_comm_manager().register_target("measure", lambda comm, opened: comm.send({"size": len(opened["buffers"][0])}))
"""
# Enterprise Gateway has no option for Tornado's settings, so a site that changes one subclasses it.
SITES_GATEWAY = """
from enterprise_gateway.enterprisegatewayapp import EnterpriseGatewayApp
class Site(EnterpriseGatewayApp):
    def init_webapp(self):
        super().init_webapp()
        self.web_app.settings["websocket_max_message_size"] = 13 * 2**20
Site.launch_instance()
"""


def raw_socket(gateway, kernel, session="raw"):
    return websocket.create_connection(
        f"ws://127.0.0.1:{gateway.port}/api/kernels/{kernel}/channels?session_id={session}"
    )


def raw_cell(code, channel="shell", **header):
    header = {"msg_id": "raw", "msg_type": "execute_request", "session": "raw", "version": "5.3"} | header
    header = {name: value for name, value in header.items() if value}
    return json.dumps({"header": header, "content": {"code": code, "silent": False}, "channel": channel})


@pytest.mark.parametrize("v1", [False, True], ids=["JSON", "v1"])
def test_a_large_output_binary_buffers_and_a_large_cell_arrive_in_both_formats(gateway, v1):
    notebook = gateway.notebook(gateway.start_kernel(), v1=v1)
    assert len(notebook.run(DISPLAY.format(50_000_000)).text) == 50_000_000
    assert notebook.run("import os; print('é' * 2**20, os.fsdecode(b'\\xe9'))").text == "é" * MIB + " \ufffd"
    notebook.run(ECHO)
    opened = notebook.send("comm_open", {"comm_id": "c", "target_name": "echo", "data": {}}, buffers=[b"\x00\xff"])
    assert list(map(bytes, notebook.wait_for("comm_msg", opened)["buffers"])) == [b"\x00\xff"]

    # The small cell must not overtake the large one.
    piece, times = '"}]\\é\n' + "x" * 20, 200_000
    notebook.execute(f"text = {piece * times!r}")
    assert notebook.run(f"text == {piece!r} * {times}").text == "True"


def upload(notebook, size):
    """How many bytes the kernel gets of a widget's upload."""
    notebook.run(MEASURE)
    opened = notebook.send("comm_open", {"comm_id": "c", "target_name": "measure", "data": {}}, buffers=[bytes(size)])
    return notebook.wait_for("comm_msg", opened)["content"]["data"]["size"]


def refusal_of(gateway, kernel, size):
    """The close frame's code and reason, for a client that reads nothing until it has sent the whole message."""
    with closing(raw_socket(gateway, kernel)) as raw:
        raw.send(raw_cell("#" * size))
        while (frame := raw.recv_frame()).opcode != websocket.ABNF.OPCODE_CLOSE:
            pass
    return int.from_bytes(frame.data[:2], "big"), frame.data[2:].decode()


def test_a_message_that_is_too_large_closes_its_websocket_with_the_reason(gateway):
    kernel = gateway.start_kernel()
    notebook = gateway.notebook(kernel)
    notebook.run("x = 42")
    code, reason = refusal_of(gateway, kernel, 12 * MIB)
    assert (code, reason.split(". ")[0]) == (1009, "Message above max_message_size=10Mi")
    assert f"kernel {kernel}, whose client sent a message above max_message_size=10Mi" in gateway.log
    assert row(gateway, kernel)["connections"] == 1
    assert notebook.run("x").text == "42"


def test_the_limit_can_be_raised_past_that_of_tornados_stream(make_gateway):
    gateway = make_gateway({"EG_PROXIES_MAX_MESSAGE_SIZE": "102Mi"})
    assert upload(gateway.notebook(gateway.start_kernel(), v1=True), 101 * MIB) == 101 * MIB


def test_a_site_that_raised_tornados_limit_keeps_it(make_gateway):
    gateway = make_gateway(options=[MANAGER], start=False)
    gateway.command = [sys.executable, "-c", SITES_GATEWAY]
    kernel = gateway.start().start_kernel()
    assert upload(gateway.notebook(kernel), 12 * MIB) == 12 * MIB
    assert "max_message_size=13Mi" in refusal_of(gateway, kernel, 13 * MIB)[1]


def test_a_large_output_just_before_exit_arrives(gateway):
    notebook = gateway.notebook(gateway.start_kernel())
    notebook.run(SEND_WHOLE)
    cell = notebook.run(f"{DISPLAY.format(50 * MIB)}; print('!', end=''); exit()")
    assert (len(cell.text), cell.stderr) == (50 * MIB + 1, "")


def test_a_cell_whose_last_messages_are_lost_as_the_kernel_exits_says_so_and_ends(gateway):
    notebook = gateway.notebook(gateway.start_kernel())
    cell = notebook.run("get_ipython().kernel.iopub_thread._really_send = lambda *_, **__: None; print('lost'); exit()")
    assert (cell.text, "some output may be missing" in cell.stderr) == ("", True)


def test_cells_that_the_kernel_ignores_and_messages_that_are_none_leave_it_idle(gateway):
    kernel = gateway.start_kernel()
    notebook = gateway.notebook(kernel)
    with closing(raw_socket(gateway, kernel)) as raw:
        raw.send(raw_cell("x = 1"))
        notebook.wait_for("execute_input", "raw")
        until(lambda: not row(gateway, kernel)["busy"])
        for message in (
            raw_cell("x = 1"),
            raw_cell("2", msg_id=None),
            raw_cell("3", "stdin"),
            "{",
            raw_cell("4", "hb"),
        ):
            raw.send(message)
        raw.send(raw_cell("", msg_id="last", msg_type="kernel_info_request", channel="control"))
        notebook.wait_for("status", "last")
        until(lambda: not row(gateway, kernel)["busy"], what="the kernel to count as idle, with no later cell")
    assert notebook.run("x").text == "1"


def test_what_is_dropped_at_each_limit_is_owned_up_to_under_the_cell(make_gateway):
    limits = {
        "MAX_OUTPUT_SIZE": "12Mi",
        "MAX_OUTPUT_BACKLOG": "4Mi",
        "MAX_OFFLINE_OUTPUT": "8Mi",
        "MAX_CONNECTIONS": "2",
    }
    gateway = make_gateway({f"EG_PROXIES_{name}": value for name, value in limits.items()})
    kernel = gateway.start_kernel()
    notebook = gateway.notebook(kernel)
    assert "An output of 13.0Mi was dropped" in notebook.run(DISPLAY.format(13 * MIB)).stderr

    # A websocket that does not read, which is then dropped with no goodbye.
    with closing(raw_socket(gateway, kernel)) as raw:
        with pytest.raises(websocket.WebSocketBadStatusException, match="429"):
            raw_socket(gateway, kernel, "one-too-many")
        assert (
            notebook.run(f"import time\nfor _ in range(40): {DISPLAY.format(MIB)}; time.sleep(0.02)").reply["status"]
            == "ok"
        )
        while "was too far behind the kernel" not in raw.recv():
            pass
        notebook.run(DISPLAY.format(10 * MIB))
        raw.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raw.shutdown()
    until(lambda: row(gateway, kernel)["connections"] == 1)

    # A websocket that is closed while a cell prints. The interrupt lets the cell go on once it is.
    notebook.run(SEND_WHOLE)
    wait = "try: print('waiting', flush=True); time.sleep(600)\nexcept KeyboardInterrupt: pass\n"
    cell = notebook.execute(f"{wait}print('first', flush=True); {DISPLAY.format(9 * MIB)}; print('last'); exit()")
    notebook.wait_for("stream", cell)
    notebook.close()
    until(lambda: row(gateway, kernel)["connections"] == 0)
    gateway.interrupt(kernel)
    await_state(gateway, kernel, "suspended")  # which follows the last output, as the reply may not
    notebook.reconnect()
    assert notebook.result(cell).text.split() == ["waiting", "first", "last"]
    assert "An output of 9.0Mi was dropped while this notebook was disconnected" in notebook.cell(cell).stderr


def test_the_gateways_own_filters_still_apply(make_gateway):
    filters = ["allow_tracebacks=False", "allowed_message_types=['execute_request']"]
    gateway = make_gateway(options=[f"--MappingKernelManager.{each}" for each in filters])
    notebook = gateway.notebook(gateway.start_kernel())
    forbidden = notebook.send("history_request", {"hist_access_type": "tail", "n": 1, "output": False, "raw": True})
    assert [error["ename"] for error in notebook.run("1 / 0").errors] == ["ExecutionError"]
    assert notebook.cell(forbidden).messages == []


def test_ipykernel_7_answers_a_request_that_arrives_as_it_replies_to_another(gateway):
    """Left to itself, it stops reading its shell socket after about a hundred such pairs."""
    notebook = gateway.notebook(gateway.start_kernel(gateway.spec("seven", image_name=IPYKERNEL_7_IMAGE)))
    for step in range(400):
        notebook.send("kernel_info_request")
        time.sleep(step % 40 / 10_000)
        notebook.wait_for("kernel_info_reply", notebook.send("kernel_info_request"))
    assert notebook.run("6 * 7").text == "42"
