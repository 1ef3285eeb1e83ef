"""Runs one function of this package from source, and leaves no module or name behind."""

from __future__ import annotations

import importlib
import json
import sys
import zlib
from base64 import b64decode
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PAYLOAD = "eg-proxies"
OUTCOME = b"J"  # the kind of the frame that ends a job


class Sources:
    """An importer. It compiles a module only when that is imported, so code for an unused library costs nothing."""

    def __init__(self, texts: dict[str, str]) -> None:
        self._texts = texts

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in self._texts else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        code = vars(module)["__code__"] = compile(self._texts[name], f"<{name}>", "exec", dont_inherit=True)
        exec(code, vars(module))  # `__code__` is for the keeper


def call(packed: bytes, entry: str, arguments: dict[str, Any]) -> Any:
    """Return what `main` of that module returns."""
    texts: dict[str, str] = json.loads(zlib.decompress(b64decode(packed)))
    displaced = {name: sys.modules.pop(name) for name in texts if name in sys.modules}
    sys.meta_path.insert(0, sources := Sources(texts))
    try:
        return importlib.import_module(entry).main(**arguments)
    finally:
        sys.meta_path.remove(sources)
        for name in texts:
            sys.modules.pop(name, None)
        sys.modules.update(displaced)


def run(packed: bytes, entry: str, arguments: dict[str, Any]) -> None:
    """The same in a kernel, where the result is a payload of the `execute_reply`."""
    payloads = sys.modules["IPython"].get_ipython().payload_manager
    payloads.write_payload({"source": PAYLOAD, "result": call(packed, entry, arguments)})


def run_job(packed: bytes, entry: str, arguments: dict[str, Any], connection: int) -> None:
    """The same in a child of the keeper, where the result or the error is the last frame on that connection."""
    try:
        outcome = json.dumps({"result": call(packed, entry, arguments)})
    except Exception as error:
        outcome = json.dumps({"error": f"{type(error).__name__}: {error}"})
    with open(connection, "wb") as stream:
        stream.write(OUTCOME + len(outcome).to_bytes(4, "big") + outcome.encode())
