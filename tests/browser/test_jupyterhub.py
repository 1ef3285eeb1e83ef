"""Two people on a real JupyterHub, with the manual's configuration."""

from eglab import manual
from eglab.gateway import MANAGER, NOTHING_SET
from eglab.jupyterhub import jupyterhub
from eglab.signing import KEY
from eglab.waiting import until
from playwright.sync_api import expect

FILES = "import glob, os; open(os.environ['KERNEL_USERNAME'] + '.txt', 'w'); print(*glob.glob('*.txt'))"
LISTED = """async () => {
    const kernels = jupyterapp.serviceManager.kernels
    await kernels.refreshRunning()
    return [...kernels.running()].map(each => each.id)
}"""


def variables_of_the_server(tab):
    """What a user can read in a terminal of their own server."""
    tab.command("terminal:create-new")
    tab.page.locator(".xterm-helper-textarea").press_sequentially("env > new && mv new env.txt\n")
    read = "() => jupyterapp.serviceManager.contents.get('env.txt').then(file => file.content, () => '')"
    return dict(line.partition("=")[::2] for line in until(lambda: tab.page.evaluate(read), every=0.5).splitlines())


def test_each_user_has_their_own_kernels_and_home(make_gateway, storage):
    env = NOTHING_SET | {"EG_PROXIES_USER_SIGNING_KEY": KEY, "EG_LIST_KERNELS": "False"}
    gateway = make_gateway(env, [MANAGER])
    gateway.spec("python_managed", **storage.settings)
    [config] = manual.blocks("docs/security.md", "JupyterHub", "python")
    with jupyterhub(gateway, config, {"USER_SIGNING_KEY": f"{KEY}\n"}) as hub:
        tabs = {name: hub.log_in(name) for name in ("ada", "bo")}
        for name, tab in tabs.items():
            assert tab.run(FILES) == f"{name}.txt"
            assert tab.page.evaluate(LISTED) == [tab.kernel_id]
        adas, bos = (tab.kernel_id for tab in tabs.values())
        tabs["bo"].command("running:show-panel")
        expect(tabs["bo"].page.locator("#jp-running-sessions")).to_contain_text(bos[:8])

        variables = variables_of_the_server(tabs["bo"])
        assert KEY not in "".join(variables.values())
        bo = gateway.holding(variables["JUPYTER_GATEWAY_AUTH_TOKEN"])
        assert [each["id"] for each in bo.get("/api/kernels").json] == [bos]
        assert (bo.delete(adas).status, bo.restart(adas).status) == (404, 404)
        assert bo.notebook(bo.start_kernel(KERNEL_USERNAME="ada")).run(FILES).text == "bo.txt"
        assert tabs["ada"].run("print(*glob.glob('*.txt'))") == "ada.txt"
