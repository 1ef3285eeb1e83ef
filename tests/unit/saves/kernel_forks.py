"""Imports the modules that its arguments name, and then forks one fresh kernel after another.

Each kernel prints its process id and answers as `shell_process.py` does, with all that a notebook would show.
An empty line says that it has ended.
"""

import builtins
import hashlib
import importlib
import io
import json
import marshal
import os
import sys
from pathlib import Path

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

shown = []


class Stream(io.TextIOBase):
    encoding = "utf-8"

    def __init__(self, name):
        self.name = name

    def write(self, text):
        if not shown or shown[-1][0] != self.name:
            shown.append([self.name, ""])
        shown[-1][1] += text
        return len(text)


class Results(DisplayHook):
    def write_output_prompt(self):
        pass

    def write_format_data(self, format_dict, md_dict=None):
        shown.append(["result", format_dict])

    def finish_displayhook(self):
        self._is_active = False


class Displays(DisplayPublisher):
    def publish(self, data, *_, **__):
        shown.append(["display", data])


class NotebookShell(InteractiveShell):
    def enable_gui(self, gui=None):
        pass

    def _showtraceback(self, etype, evalue, stb):
        shown.append(["error", f"{etype.__name__}: {evalue}"])


def keep_compiled(folder, compile=compile):
    """A third of a small save is the compiling of its own source, which need not be done again for each case."""

    def cached(source, name, *arguments, **options):
        if not str(name).startswith("<eg_proxies"):
            return compile(source, name, *arguments, **options)
        if not (file := folder / hashlib.md5((name + source).encode()).hexdigest()).exists():
            file.write_bytes(marshal.dumps(compile(source, name, *arguments, **options)))
        return marshal.loads(file.read_bytes())

    folder.mkdir(exist_ok=True)
    builtins.compile = cached


def serve(shell, replies):
    print(os.getpid(), file=replies, flush=True)
    for line in sys.stdin:
        request = json.loads(line)
        silent = bool(request.get("silent"))
        result = shell.run_cell(request["code"], store_history=not silent, silent=silent)
        reply = {
            "status": "ok" if result.success else "error",
            "error": repr(result.error_in_exec or result.error_before_exec),
            "user_expressions": shell.user_expressions(request.get("user_expressions", {})),
            "payload": shell.payload_manager.read_payload(),
            "shown": shown,
        }
        shell.payload_manager.clear_payload()
        print(json.dumps(reply, default=repr), file=replies, flush=True)
        shown.clear()


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.stdout, sys.stderr = Stream("stdout"), Stream("stderr")
    sys.path[0] = ""
    shell = NotebookShell.instance(
        config=Config(HistoryManager={"enabled": False}),
        displayhook_class=Results,
        display_pub_class=Displays,
        ast_node_interactivity="all",
        xmode="Minimal",
    )
    shell.user_ns_hidden.update(shell.user_ns)  # as a kernel does once it has started
    for name in sys.argv[1:]:
        importlib.import_module(name)
    keep_compiled(Path.cwd() / ".compiled")
    shown.clear()
    while sys.stdin.readline():
        if not (kernel := os.fork()):
            os.setsid()
            os.chdir("work")
            serve(shell, replies)
            os._exit(0)
        os.waitpid(kernel, 0)
        print(file=replies, flush=True)
    os._exit(0)


main()
