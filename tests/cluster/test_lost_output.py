"""Output that a real kernel drops, or that a real Jupyter server could not take."""

import json
import os
import re
import signal
import socket
from contextlib import closing
from pathlib import Path
from urllib.request import Request, urlopen

from eglab import kube
from eglab.notebook import Notebook
from eglab.scenes import row
from eglab.waiting import until

MIB = 2**20
DISPLAY = "display({{'text/plain': 'x' * {}}}, raw=True)"
# It tells the test directly when it has sent everything, and starts only once the gateway has been stopped.
FLOOD = """
import socket
with socket.create_server(("", 0)) as server:
    print(server.getsockname()[1], flush=True)
    with server.accept()[0]:
        for number in range(3000): display(str(number) + "x" * 10000)
"""


def test_a_cell_whose_kernel_outruns_the_gateway_is_told_so_and_ends(make_gateway):
    gateway = make_gateway()
    kernel = gateway.start_kernel()
    notebook = gateway.notebook(kernel)
    cell = notebook.execute(FLOOD)
    port = int(notebook.wait_for("stream", cell)["content"]["text"])
    os.kill(gateway.pid, signal.SIGSTOP)
    try:
        with socket.create_connection((kube.pod(kernel)["status"]["podIP"], port), 60) as flood:
            assert flood.recv(1) == b""
    finally:
        os.kill(gateway.pid, signal.SIGCONT)
    assert (notebook.result(cell).notices, notebook.cell(cell).reply["status"]) == (["output_lost"], "ok")
    until(lambda: not row(gateway, kernel)["busy"])
    assert notebook.run("for number in range(1500): display(number)").notices == []


def test_an_output_that_is_too_large_to_receive_costs_its_cell_a_line_and_the_gateway_nothing(make_gateway):
    gateway = make_gateway({"EG_PROXIES_MAX_OUTPUT_SIZE": "1Mi"})
    notebook = gateway.notebook(gateway.start_kernel())
    send = "import comm; comm.create_comm('c').send(buffers=[bytes(300 * 2**20)])"
    assert notebook.run(send).notices == ["output_lost"]
    assert notebook.run("6 * 7").text == "42"
    [peak] = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{gateway.pid}/status").read_text())
    assert int(peak) < 300 * 1024


def test_through_a_jupyter_server_no_large_or_binary_message_cuts_the_connection_or_vanishes(jupyterlab):
    headers = {"Authorization": f"token {jupyterlab.token}"}
    with urlopen(Request(f"{jupyterlab.url}/api/kernels", b'{"name": "python_managed"}', headers)) as response:
        url = f"ws://127.0.0.1:{jupyterlab.port}/api/kernels/{json.load(response)['id']}/channels"
    with closing(Notebook(url, headers=headers)) as notebook:
        assert len(notebook.run(DISPLAY.format(9 * MIB)).text) == 9 * MIB
        assert notebook.run(DISPLAY.format(11 * MIB)).notices == ["output_too_large"]
        assert notebook.run(f"print('é' * {6 * MIB})").text == "é" * 6 * MIB
        binary = notebook.run("import comm; comm.create_comm('c').send(buffers=[b'\\xff']); 42")
        assert (binary.notices, binary.text) == (["output_dropped"], "42")
        paged = notebook.run(f"get_ipython().payload_manager.write_payload({{'data': 'x' * {11 * MIB}}});")
        assert (paged.reply["status"], set(paged.notices)) == ("error", {"output_too_large"})
    assert "Lost connection to Gateway" not in jupyterlab.log
