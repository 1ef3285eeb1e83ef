"""A program that uses Enterprise Gateway's kernel manager with no gateway. It prints what it finds, as JSON."""

import asyncio
import json
import sys
from contextlib import suppress

import nbformat
from enterprise_gateway.services.kernels.remotemanager import RemoteKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import DeadKernelError
from tornado.web import HTTPError

ENV = {"KERNEL_USERNAME": "ada", "KERNEL_MEMORY_LIMIT": "300Mi"}


def run_notebook(*sources):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    client = NotebookClient(notebook, kernel_name="python_managed", kernel_manager_class=RemoteKernelManager)
    try:
        client.execute(env=ENV)
    except DeadKernelError:
        print(json.dumps("dead"))
    return [output.text.strip() for cell in notebook.cells for output in cell.outputs]


def notebooks():
    show = "import os; print(*map(os.environ.get, ('KERNEL_ID', 'KERNEL_POD_NAME', 'MEM_LIMIT')), flush=True)"
    closed = "assert 'eg-proxies-keeper' in get_ipython().meta"
    return [run_notebook(show, closed), run_notebook(show, "os._exit(1)")]


def a_loop_for_each_call():
    manager = RemoteKernelManager(kernel_name="python_managed")
    with suppress(HTTPError):  # after which the same manager is tried again
        asyncio.run(manager.start_kernel(env=ENV | {"KERNEL_NAMESPACE": "no-such-namespace"}))
    asyncio.run(manager.start_kernel(env=ENV | {"KERNEL_NAMESPACE": ""}))  # the manager remembers variables
    names = [manager.process_proxy.kernel_pod_name]
    asyncio.run(manager.restart_kernel())
    names.append(manager.process_proxy.kernel_pod_name)
    asyncio.run(manager.shutdown_kernel())
    return [manager.kernel_id, *names]


print(json.dumps(globals()[sys.argv[1]]()))
