"""A kernelspec's kernel.json: read by the gateway's own reader, and replaced whole or not at all."""

import json
import os
import shutil
import warnings
from pathlib import Path

from jupyter_client.kernelspec import KernelSpec
from traitlets import TraitError

from eg_proxies.model.errors import Refusal
from eg_proxies.model.types import Json

NAME = "kernel.json"


def folder_of(path: Path) -> Path:
    return path.parent if path.name.lower() == NAME and not path.is_dir() else path


def read(folder: Path) -> Json:
    """The file as written, provided that the gateway can load it."""
    try:
        document = json.loads((folder / NAME).read_text(encoding="utf-8"))
        if not isinstance(document, dict):
            raise Refusal(f"{NAME} must hold one JSON object, in braces.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about keys that it ignores
            KernelSpec.from_resource_dir(str(folder))
    except (FileNotFoundError, NotADirectoryError):
        raise Refusal(f"There is no {folder / NAME}. Name a folder that holds one, spelled in lower case.") from None
    except OSError as error:
        raise Refusal(f"{NAME} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise Refusal(f"{NAME} is not UTF-8, which is all that the gateway reads. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise Refusal(_syntax(error)) from None
    except RecursionError:
        raise Refusal(f"{NAME} is nested too deeply for Python to read.") from None
    except (TraitError, TypeError, ValueError) as error:
        raise Refusal(f"Jupyter cannot load {NAME}: {str(error)[:200]}") from None
    return document


def _syntax(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith("\ufeff"):
        return f"{NAME} has a byte-order mark, which the gateway cannot read. Save it as UTF-8 without one."
    if not error.doc.strip():
        return f"{NAME} is empty."
    if rest.startswith(("//", "/*", "#")):
        cause = "JSON allows no comments"
    elif rest.startswith("```"):
        cause = "it has a Markdown code fence"
    elif "trailing comma" in error.msg or (before.endswith(",") and rest.startswith(("}", "]"))):
        cause = "JSON allows no comma before a closing bracket"
    else:
        cause = f"{error.msg.removesuffix(' at')}, at " + (ascii(rest[0]) if rest else "the end of the file")
    return f"{NAME} is not JSON at line {error.lineno}, column {error.colno}: {cause}."


def as_text(document: Json) -> str:
    # Half a surrogate pair has no UTF-8 form, and its backslash escape is also JSON's.
    return json.dumps(document, indent=2, ensure_ascii=False).encode(errors="backslashreplace").decode() + "\n"


def write(folder: Path, text: str, name: str = NAME) -> None:
    """A running gateway may read the file at any moment. The folder's other files stay."""
    file = Path(os.path.realpath(folder / name))
    draft = file.with_name(f".{name}.{os.getpid()}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(text.encode())
            if file.exists():
                shutil.copymode(file, draft)
                if os.geteuid() == 0:
                    os.chown(draft, file.stat().st_uid, file.stat().st_gid)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Refusal(f"Cannot write {file}: {error.strerror}.") from None
