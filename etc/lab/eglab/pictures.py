"""Takes the pictures of docs/notebook.md and of the README, in a real JupyterLab. This redraws them all:

    make prepare && etc/lab/cluster with .venv/bin/python -m eglab.pictures

Name some, such as `sleep memory`, to redraw only those.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser

from .gateway import MANAGER, Gateway
from .jupyterlab import PATIENCE, JupyterLab, Tab, chromium
from .kernelspecs import SCIENCE_IMAGE, set_display_name
from .kube import Json
from .paths import REPO
from .scenes import await_state

WIDTH = 1050  # the longest line of `%kernel` just fits
ADMIN_TOKEN = "for-the-pictures"
LOAD = "import numpy as np\nreadings = np.ones(25_000_000)"


def sleep(gateway: Gateway, tab: Tab) -> None:
    """A kernel is left alone until it sleeps, and the next cell finds its variables."""
    tab.run(LOAD)
    tab.wait_for_output(0, "asleep since", timeout=120)
    await_state(gateway, tab.kernel_id, "suspended")
    assert "Restored" in tab.run("print(readings.sum())")


def memory(gateway: Gateway, tab: Tab) -> None:
    """A cell runs out of memory, and works once its user has raised the limit."""
    too_much = "import numpy as np\nprint(np.ones(75_000_000).sum())"
    tab.wait_for_output(tab.execute(too_much), "KernelOutOfMemory")
    tab.dismiss_dialog()
    tab.wait_for_status("Idle")
    tab.wait_for_output(tab.execute("%kernel memory 1Gi"), "Nothing was lost")
    assert tab.run(too_much) == "75000000.0"


def status(gateway: Gateway, tab: Tab) -> None:
    """`%kernel` gives the files' size, and names a variable that would not survive a sleep."""
    tab.run(f"{LOAD}\nnp.save('first.npy', readings[:1_000_000])\nimport socket\nfeed = socket.socket()")
    assert "These cannot be saved: feed" in (shown := tab.run("%kernel")), shown


def operator(gateway: Gateway, tab: Tab) -> None:
    """An operator suspends the kernel, and says why."""
    message = "We are replacing a server."
    tab.run(LOAD)
    done = gateway.cli("suspend", tab.kernel_id, "--url", gateway.url, "--message", message, "--yes")
    assert done.returncode == 0, done.stderr
    tab.wait_for_output(0, message)


# Each scene has its kernel's memory limit, its idle timeout, and the name that states both.
SCENES: dict[Callable[[Gateway, Tab], None], tuple[str, str, str]] = {
    sleep: ("2Gi", "1m", "Python (2 GiB, sleeps after 1 min)"),
    memory: ("512Mi", "1h", "Python (512 MiB, sleeps after 1 h)"),
    status: ("2Gi", "1h", "Python (2 GiB, sleeps after 1 h)"),
    operator: ("2Gi", "1h", "Python (2 GiB, sleeps after 1 h)"),
}


def open_alone(browser: Browser, link: str) -> Tab:
    """Open a notebook with no side bar, at twice the resolution, so that its text stays sharp."""
    page = browser.new_page(viewport={"width": WIDTH, "height": 900}, device_scale_factor=2)
    page.set_default_timeout(PATIENCE * 1000)
    page.goto(link)
    tab = Tab(page)
    tab.wait_for_status("Idle")
    page.evaluate("jupyterapp.shell.collapseLeft()")
    return tab


def photograph(tab: Tab, file: Path) -> None:
    """Keep the notebook's toolbar and its cells, down to the empty one that Shift+Enter has added."""
    panel = tab.page.locator(".jp-NotebookPanel").bounding_box()
    empty = tab.page.locator(".jp-Notebook .jp-CodeCell").last.bounding_box()
    assert panel and empty
    panel["height"] = empty["y"] - panel["y"]
    tab.page.screenshot(path=file, clip=panel)


def main(names: list[str]) -> None:
    by_name = {scene.__name__: scene for scene in SCENES}
    if unknown := set(names) - set(by_name):
        sys.exit(f"There is no picture {', '.join(sorted(unknown))}. Choose from {', '.join(by_name)}.")
    with Gateway({"EG_PROXIES_ADMIN_TOKEN": ADMIN_TOKEN}, [MANAGER]) as gateway:
        gateway.account.grant_optional_role()
        for name, scene in by_name.items():
            limit, timeout, shown = SCENES[scene]
            # The warning is off because a cell that fills its memory within a second gets it only by chance.
            settings: Json = {"memory_limit": limit, "cull_idle_timeout": timeout, "memory_warning": "off"}
            gateway.spec(name, image_name=SCIENCE_IMAGE, **settings)
            set_display_name(gateway.kernels_dir / name, shown)
        with JupyterLab(gateway) as lab, chromium() as browser:
            for name in names or by_name:
                tab = open_alone(browser, lab.write_notebook(name, name, ""))
                by_name[name](gateway, tab)
                photograph(tab, file := REPO / f"docs/notebook-{name}.png")
                tab.page.close()
                print(file.relative_to(REPO), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
