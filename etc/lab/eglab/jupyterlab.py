"""A real JupyterLab in front of a gateway, and its notebooks as a person sees them in Chromium.

def test_sum(jupyterlab):
    tab = jupyterlab.open("python_managed")
    assert tab.run("6 * 7") == "42"
"""

import json
import re
import secrets
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from .gateway import Gateway
from .kernelspecs import Env
from .kube import Json
from .paths import JUPYTERLAB, STATE
from .ports import free_port, listening
from .waiting import until

PATIENCE = 60  # seconds

SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension:kernel-status": {"showStatusBarItem": True},
    # JupyterLab 4.7 sends widget messages to ipykernel 7's subshells only if asked. That is the harder case.
    "@jupyterlab/apputils-extension:kernels-settings": {"commsOverSubshells": "perCommTarget"},
    # Otherwise cells that are scrolled out of sight are not in the page.
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}
# JupyterLab asks each new kernel for its widgets. ipykernel logs that it has none, and if a cell has begun by the time
# that it reads its own stderr, the lines show under that cell.
_NO_WIDGETS = re.compile(r"(\[[EW] .*\] No such comm(: [-\w]+| target registered: jupyter\.widget\.control)\s*)+")
# JupyterLab draws a stream's text in a later frame than the area that holds it.
_DRAWN = """new Promise(done => {
    const after = frames => frames ? requestAnimationFrame(() => after(frames - 1)) : done();
    after(3);
    setTimeout(done, 2000);
})"""
_NOTEBOOK = "jupyterapp.shell.currentWidget"


@contextmanager
def chromium() -> Iterator[Browser]:
    """Playwright occupies this thread's event loop until it stops, so this must not outlive a test."""
    program = shutil.which("chromium-headless-shell")
    assert program, "Chromium is not installed. Run: make prepare"
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=["--disable-gpu"]) as browser,
    ):
        yield browser


def new_window(browser: Browser) -> Page:
    page = browser.new_page(viewport={"width": 1100, "height": 640})
    page.set_default_timeout(PATIENCE * 1000)
    page.on("dialog", lambda leave_this_page: leave_this_page.accept())
    return page


def open_link(browser: Browser, link: str) -> "Tab":
    """Open the link to a notebook in a new window."""
    page = new_window(browser)
    page.goto(link)
    return Tab(page)


def notebook_of(spec: str, *sources: str) -> Json:
    empty: Json = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    return {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {"kernelspec": {"name": spec, "display_name": spec}},
        "cells": [empty | {"id": uuid.uuid4().hex, "source": source} for source in sources],
    }


class JupyterLab:
    """`env` is the server's: it passes KERNEL_* variables on to the gateway. `folder` holds the notebooks."""

    def __init__(self, gateway: Gateway, env: Env | None = None, port: int | None = None) -> None:
        self.port = port or free_port()
        self.token = secrets.token_hex(16)
        self.url = f"http://127.0.0.1:{self.port}"
        with ExitStack() as stack:
            self.home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jupyterlab-", dir=STATE)))
            self.folder = self.home / "notebooks"
            self.folder.mkdir()
            (self.home / "overrides.json").write_text(json.dumps(SETTINGS))
            (self.home / "page_config.json").write_text(json.dumps({"buildCheck": False}))
            # jsonschema does without this optional package, whose import is two fifths of the server's start.
            (self.home / "rfc3987_syntax.py").write_text("raise ImportError")
            with (self.home / "log").open("w") as log:
                process = self._spawn(gateway, env or {}, log.fileno())
            stack.callback(process.wait)
            stack.callback(process.kill)  # a polite stop would delete the kernels, which are the gateway's to end
            until(lambda: listening(self.port) or process.poll() is not None, what="JupyterLab to listen")
            if process.poll() is not None:
                raise RuntimeError(f"JupyterLab did not start:\n{self.log}")
            self._stack = stack.pop_all()

    def _spawn(self, gateway: Gateway, env: Env, log: int) -> "subprocess.Popen[bytes]":
        command = [
            str(JUPYTERLAB / "bin/jupyter-lab"),
            *("--no-browser", "--allow-root", "--expose-app-in-browser"),
            *("--ip=127.0.0.1", f"--port={self.port}", "--port-retries=0", f"--gateway-url={gateway.url}"),
            f"--ServerApp.root_dir={self.folder}",
            f"--LabApp.app_settings_dir={self.home}",
            "--LabApp.extension_manager=readonly",  # the default one calls PyPI
            "--LanguageServerManager.autodetect=False",  # which runs npm
        ]
        defaults = {
            "PATH": f"{JUPYTERLAB}/bin:/usr/bin:/bin",
            "HOME": str(self.home),
            "PYTHONPATH": str(self.home),
            "KERNEL_USERNAME": "ada",
            "JUPYTER_TOKEN": self.token,
            "JUPYTER_GATEWAY_AUTH_TOKEN": gateway.env.get("EG_AUTH_TOKEN", ""),
        }
        return subprocess.Popen(
            command, env=defaults | env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )

    @property
    def log(self) -> str:
        return (self.home / "log").read_text(errors="replace")

    def write_notebook(self, name: str, spec: str, *sources: str) -> str:
        """Save a notebook of code cells, and return the link that opens it."""
        (self.folder / f"{name}.ipynb").write_text(json.dumps(notebook_of(spec, *sources)))
        return f"{self.url}/lab/workspaces/{name}/tree/{name}.ipynb?token={self.token}"

    @cached_property
    def _browser(self) -> Browser:
        return self._stack.enter_context(chromium())

    def open(self, spec: str = "python_managed", wait: bool = True) -> "Tab":
        """Open a new notebook in a new window and, unless told not to, wait until its kernel is idle."""
        tab = open_link(self._browser, self.write_notebook(f"notebook-{uuid.uuid4().hex[:4]}", spec, ""))
        if wait:
            tab.wait_for_status("Idle")
        return tab

    def close(self) -> None:
        self._stack.close()

    def __enter__(self) -> "JupyterLab":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Tab:
    """One open notebook. Cells are numbered from 0, and `page` is Playwright's, for anything else."""

    def __init__(self, page: Page) -> None:
        self.page = page
        self._cells = page.locator(".jp-Notebook .jp-CodeCell")
        self._status = page.locator("#jp-main-statusbar [title^='Change kernel for']")
        self._dialog = page.locator(".jp-Dialog-content")
        self._debugger = page.locator(".jp-DebuggerBugButton")
        self._cells.first.wait_for()

    @property
    def kernel_id(self) -> str:
        return str(self.page.wait_for_function(f"{_NOTEBOOK}.sessionContext.session?.kernel?.id").json_value())

    def wait_for_status(self, status: str, timeout: float = PATIENCE) -> None:
        expect(self._status).to_have_text(re.compile(rf"\| {status}$"), timeout=timeout * 1000)

    def execute(self, code: str) -> int:
        """Type into the last cell and press Shift+Enter. Returns the cell's number, without waiting for its end."""
        cell = self.write(code)
        self.press(cell, "Shift+Enter")
        self._cells.nth(cell + 1).wait_for()
        return cell

    def write(self, code: str) -> int:
        """Type into the last cell, and return its number."""
        cell = self._cells.count() - 1
        self._cells.nth(cell).locator(".cm-content").fill(code)
        return cell

    def press(self, cell: int, keys: str) -> None:
        self._cells.nth(cell).locator(".cm-content").press(keys)

    def result(self, cell: int, timeout: float = PATIENCE) -> str:
        """Wait until a cell has its number and the kernel is idle, and return the cell's output."""
        expect(self._prompt(cell)).to_have_text(re.compile(r"\[\d+\]"), timeout=timeout * 1000)
        self.wait_for_status("Idle", timeout)
        return self.output(cell)

    def run(self, code: str, timeout: float = PATIENCE) -> str:
        return self.result(self.execute(code), timeout)

    def output(self, cell: int) -> str:
        """All that shows under a cell now."""
        return _text(self._cells.nth(cell).locator(".jp-OutputArea-output"))

    def red_output(self, cell: int) -> str:
        """The part of it on a red ground: errors and stderr."""
        return _text(self._cells.nth(cell).locator("[data-mime-type='application/vnd.jupyter.stderr']"))

    def error(self, cell: int) -> str:
        """Wait until a cell has ended with an error, and return that error's name."""
        outputs = f"{_NOTEBOOK}.model.cells.get({cell}).outputs.toJSON()"
        name = self.page.wait_for_function(f"{outputs}.find(each => each.output_type == 'error')?.ename").json_value()
        expect(self._prompt(cell)).not_to_contain_text("*", timeout=PATIENCE * 1000)
        return str(name)

    def wait_for_output(self, cell: int, text: str, timeout: float = PATIENCE) -> str:
        """Wait until `text` shows under a cell, finished or not, and return all its output."""
        expect(self.under(cell)).to_contain_text(text, timeout=timeout * 1000)
        return self.output(cell)

    def under(self, cell: int) -> Locator:
        """A cell's output area, with its widgets and its `input()` prompt."""
        return self._cells.nth(cell).locator(".jp-Cell-outputArea")

    def move_slider(self, cell: int) -> None:
        """Move the slider under a cell one step to the right."""
        self.under(cell).get_by_role("slider").press("ArrowRight")

    def open_console(self) -> "Console":
        """Open a console on this notebook's kernel, below the notebook."""
        self.command("notebook:create-console")
        return Console(self.page)

    def command(self, name: str) -> None:
        """Choose a menu item by its command's name, without waiting for a dialog that it may open."""
        self.page.evaluate("name => { jupyterapp.commands.execute(name) }", name)

    def start_debugger(self) -> None:
        expect(self._debugger).to_be_enabled(timeout=PATIENCE * 1000)
        self._debugger.click()
        self.page.locator(".jp-NotebookPanel[data-jp-debugger]").wait_for()

    @property
    def debugger_on(self) -> bool:
        return self._debugger.get_attribute("aria-pressed") == "true"

    @property
    def paused(self) -> bool:
        """Whether the debugger marks a line as the one where it has stopped."""
        return self.page.locator(".jp-DebuggerEditor-highlight").count() > 0

    def click_gutter(self, cell: int, line: int) -> None:
        """Ask for a breakpoint. Lines are numbered from 1."""
        gutter = self._cells.nth(cell).locator(".cm-gutter.cm-breakpoint-gutter")
        gutter.scroll_into_view_if_needed()
        column, row = gutter.bounding_box(), self._cells.nth(cell).locator(".cm-line").nth(line - 1).bounding_box()
        assert column and row
        self.page.mouse.click(column["x"] + column["width"] / 2, row["y"] + row["height"] / 2)

    @property
    def breakpoints(self) -> int:
        """How many the debugger's panel lists."""
        return self.page.locator(".jp-DebuggerBreakpoint").count()

    @property
    def prompts(self) -> list[str]:
        """What stands before each cell: its number, `*` while it waits or runs, or nothing if it has not run."""
        return [text.strip("[]: ") for text in self._cells.locator(".jp-InputPrompt").all_inner_texts()]

    def _prompt(self, cell: int) -> Locator:
        return self._cells.nth(cell).locator(".jp-InputPrompt")

    def restart(self) -> int:
        """Press the restart button and confirm. Returns the HTTP status of the restart, once it has one."""
        self._toolbar("notebook:restart-kernel").click()
        with self.page.expect_response(re.compile(r"/api/kernels/[^/]+/restart")) as response:
            self._dialog.locator("button.jp-mod-accept").click()
        return response.value.status

    def change_kernel(self, spec: str) -> None:
        """Choose Kernel, then Change Kernel, and have a new kernel of that kernelspec started."""
        old = self.page.evaluate(f"{_NOTEBOOK}.sessionContext.session?.kernel?.id")
        self.command("kernelmenu:change")
        self._dialog.locator("select").select_option(json.dumps({"name": spec}, separators=(",", ":")))
        self._dialog.locator("button.jp-mod-accept").click()
        until(lambda: self.kernel_id != old, PATIENCE, "the new kernel")
        self.wait_for_status("Idle")

    def interrupt(self) -> None:
        self._toolbar("notebook:interrupt-kernel").click()

    def _toolbar(self, command: str) -> Locator:
        return self.page.locator(f".jp-NotebookPanel-toolbar [data-command='{command}']")

    @property
    def dialog(self) -> str:
        """The text of the dialog that is open, or nothing."""
        return _text(self._dialog)

    def dismiss_dialog(self) -> str:
        """Wait for a dialog, press its last button, and return its text."""
        dialog = self._dialog.element_handle()
        text = dialog.inner_text()
        self._dialog.locator(".jp-Dialog-button").last.click()
        dialog.wait_for_element_state("hidden")
        return text

    def save(self) -> str:
        """Save the notebook, and return its file's name."""
        self.page.evaluate(f"{_NOTEBOOK}.context.save()")
        return str(self.page.evaluate(f"{_NOTEBOOK}.context.path"))

    def reload(self) -> None:
        """Save the notebook, and load the page again."""
        self.save()
        self.page.reload()
        self._cells.first.wait_for()

    def screenshot(self, file: Path) -> None:
        self.page.screenshot(path=file)


class Console:
    """A console, which has a websocket of its own."""

    def __init__(self, page: Page) -> None:
        self._editor = page.locator(".jp-CodeConsole-promptCell .cm-content")
        self._cells = page.locator(".jp-CodeConsole-content .jp-CodeCell")
        page.locator(".jp-CodeConsole-banner", has_text="IPython").wait_for()

    def execute(self, code: str) -> Locator:
        """Enter a cell, and return it without waiting for its end."""
        cell = self._cells.nth(self._cells.count())
        self._editor.fill(code)
        self._editor.press("Shift+Enter")
        return cell

    def run(self, code: str) -> str:
        """Run a cell that ends in an expression, and return all its output."""
        cell = self.execute(code)
        # The area is there a moment before its text.
        expect(cell.locator(".jp-OutputArea-executeResult .jp-OutputArea-output")).not_to_be_empty(
            timeout=PATIENCE * 1000
        )
        return _text(cell.locator(".jp-OutputArea-output"))


def _text(parts: Locator) -> str:
    parts.page.evaluate(_DRAWN)
    texts = (text.strip() for text in parts.all_inner_texts())
    return "\n".join(text for text in texts if not _NO_WIDGETS.fullmatch(text))
