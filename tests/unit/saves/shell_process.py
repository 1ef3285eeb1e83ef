"""An IPython shell in a process of its own, which answers `execute_request` contents, one JSON line for each."""

import json
import os
import sys

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
shell.user_ns_hidden.update(shell.user_ns)  # as a kernel does once it has started
for line in sys.stdin:
    request = json.loads(line)
    result = shell.run_cell(request["code"], store_history=not request.get("silent"), silent=request.get("silent"))
    reply = {
        "status": "ok" if result.success else "error",
        "error": repr(result.error_in_exec or result.error_before_exec),
        "user_expressions": shell.user_expressions(request.get("user_expressions", {})),
        "payload": shell.payload_manager.read_payload(),
    }
    shell.payload_manager.clear_payload()
    print(json.dumps(reply), file=replies, flush=True)
