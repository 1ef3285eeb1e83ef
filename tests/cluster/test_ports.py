"""A Python kernel's ports, as another user's cell finds them on a network with no policy."""

from pathlib import Path

import pytest
from eglab import kube, node
from eglab.kernelspecs import IPYKERNEL_6_IMAGE, IPYKERNEL_7_IMAGE
from eglab.reach import listening_ports
from eglab.scenes import has_keeper, history, sleep
from eglab.waiting import until

STRANGER = Path(__file__).with_name("stranger.py").read_text()
OWN_PORTS = """import ipykernel
print(*sorted(port for name, port in ipykernel.get_connection_info(unpack=True).items() if name.endswith('_port')))"""
# The first match takes days, in C, and no other thread of the kernel runs meanwhile.
STUCK_IN_C = "import re, time; print('began', flush=True); time.sleep(0.1); re.match('(a+)+b', 'a' * 60)"
KILL_CHILDREN = "import psutil\nfor child in psutil.Process().children(): child.kill()"


def cpu_ticks(pod):
    return sum(int(Path(f"/proc/{pid}/stat").read_text().split()[13]) for pid in node.live_pids(pod))


def debug(notebook, command, **arguments):
    request = {"type": "request", "seq": 1, "command": command, "arguments": arguments}
    assert notebook.wait_for("debug_reply", notebook.send("debug_request", request, "control"))["content"]["success"]


@pytest.mark.parametrize("image", [IPYKERNEL_6_IMAGE, IPYKERNEL_7_IMAGE], ids=["ipykernel6", "ipykernel7"])
def test_a_cell_of_another_user_reads_nothing_and_stops_nothing(gateway, namespace, image):
    spec = gateway.spec(f"ports-{image[-3]}", image_name=image, namespace=namespace, memory_limit="400Mi")
    kernel = gateway.start_kernel(spec)
    notebook = gateway.notebook(kernel)
    stranger = gateway.notebook(gateway.start_kernel(spec, KERNEL_USERNAME="eve"))
    notebook.run("x = 42")
    sleep(gateway, kernel, notebook)  # so this is a later pod, with a restore behind it
    ports = list(map(int, notebook.run(OWN_PORTS).text.splitlines()[-1].split()))
    pod = kube.pod(kernel)
    debug(notebook, "initialize", adapterID="python")
    debug(notebook, "attach")
    assert (len(ports), listening_ports(pod), has_keeper(pod)) == (5, ports, True)
    debug(notebook, "disconnect")

    place = f"{pod['status']['podIP']!r}, {ports}"
    assert stranger.run(f"{STRANGER}\nlisten({place}); call({place})").text == str(ports)
    cell = notebook.execute("print(input(), x)")
    prompt = notebook.wait_for("input_request", cell)
    notebook.send("input_reply", {"value": "secret"}, "stdin", prompt["header"])
    assert notebook.result(cell).text == "secret 42"
    assert stranger.run("heard()").text == "[]"

    notebook.wait_for("stream", cell := notebook.execute(STUCK_IN_C))
    before = cpu_ticks(pod)
    until(lambda: cpu_ticks(pod) > before + 30, what="the match to begin")
    assert gateway.interrupt(kernel).status == 204
    assert [error["ename"] for error in notebook.result(cell).errors] == ["KeyboardInterrupt"]

    before = node.live_pids(pod)
    notebook.result(notebook.execute(KILL_CHILDREN))
    until(lambda: node.live_pids(pod) - before and has_keeper(pod), what="another keeper")
    assert notebook.run("x").text == "42"
    assert stranger.run("heard()").text == "[]"
    assert [event for event, _ in history(gateway, kernel)] == ["suspend", "wake"]
