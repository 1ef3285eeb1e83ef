"""What a person sees in JupyterLab of their home and their limits, on a gateway with its guardrails on."""

from eglab import kube
from eglab.gateway import MANAGER
from eglab.scenes import EAT_MEMORY
from eglab.signing import KEY, token_of
from eglab.waiting import until


def test_files_are_said_to_be_kept_and_a_refusal_says_what_to_stop(make_gateway, make_jupyterlab, storage):
    env = {"EG_PROXIES_USER_SIGNING_KEY": KEY, "EG_PROXIES_MANAGED_ONLY": "true"}
    gateway = make_gateway(env, [MANAGER])
    gateway.spec("python_managed", memory_limit="300Mi", max_memory_per_user="500Mi", **storage.settings)
    jupyterlab = make_jupyterlab(gateway.holding(token_of(storage.name)))
    tab = jupyterlab.open()
    assert tab.run("open('thesis.txt', 'w').write('four')") == "4"
    told = tab.wait_for_output(tab.execute(EAT_MEMORY), "Out of memory")
    assert "Files in your home folder, /home/jovyan, are kept." in told
    assert "Kernel Restarting" in tab.dismiss_dialog()
    assert tab.run("print(open('thesis.txt').read())") == "four"

    kernel = tab.kernel_id
    assert tab.restart() == 200
    tab.reload()
    tab.wait_for_status("Idle")
    assert (tab.kernel_id, tab.run("6 * 7")) == (kernel, "42")

    dialog = jupyterlab.open(wait=False).dismiss_dialog()
    assert f"Over your 500Mi of memory. Shut down python_managed ({kernel[:8]})" in dialog
    tab.command("notebook:shutdown-kernel")
    until(lambda: not kube.pods(kernel), what="the kernel that was shut down to go")
    assert jupyterlab.open().run("print(open('thesis.txt').read())") == "four"
