"""Runs one function of this package from source, and leaves no module or name behind."""

from __future__ import annotations

import json
import sys
import zlib
from base64 import b64decode
from types import ModuleType
from typing import Any

from IPython import get_ipython

PAYLOAD = "eg-proxies"


def run(packed: bytes, arguments: dict[str, Any]) -> None:
    """Load the modules in order, and call `main` of the last. Its result is a payload of the `execute_reply`."""
    sources: dict[str, str] = json.loads(zlib.decompress(b64decode(packed)))
    displaced = {name: sys.modules[name] for name in sources if name in sys.modules}
    try:
        for name, source in sources.items():
            module = sys.modules[name] = ModuleType(name)
            code = vars(module)["__code__"] = compile(source, f"<{name}>", "exec", dont_inherit=True)  # for the keeper
            exec(code, vars(module))
        result = module.main(**arguments)
    finally:
        for name in sources:
            sys.modules.pop(name, None)
        sys.modules.update(displaced)
    get_ipython().payload_manager.write_payload({"source": PAYLOAD, "result": result})
