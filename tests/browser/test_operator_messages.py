"""What a person sees in JupyterLab when an operator suspends or stops their kernel."""

from eglab.gateway import MANAGER

MESSAGE = "<b>Back</b> at **3**, 100%"


def test_the_message_shows_at_once_and_as_plain_text(make_gateway, make_jupyterlab):
    gateway = make_gateway({"EG_PROXIES_ADMIN_TOKEN": "an-operators-own-token"}, [MANAGER])
    tab = make_jupyterlab(gateway).open()

    def act(command):
        done = gateway.cli(command, tab.kernel_id, "--yes", "--message", MESSAGE, "--url", gateway.url)
        assert done.returncode == 0, done.stdout + done.stderr

    tab.result(last := tab.execute("kept = 42"))
    act("suspend")
    assert "Run any cell to wake it" in tab.wait_for_output(last, f"An operator suspended this kernel: {MESSAGE}.")
    shown = tab.result(woken := tab.execute("kept"))
    assert MESSAGE in shown and shown.endswith("42")
    assert (tab.output(last), tab.dialog) == ("", "")

    act("stop")
    tab.wait_for_output(woken, f"An operator shut this kernel down: {MESSAGE}.")
