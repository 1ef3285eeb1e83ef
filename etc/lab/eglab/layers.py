"""Images that a test makes in a moment, by adding a layer to one that the node has, and the wheels that it installs."""

import hashlib
import io
import json
import secrets
import subprocess
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import PurePosixPath

from . import images
from .kube import Json

SITE_PACKAGES = "opt/conda/lib/python3.11/site-packages"
USER, GROUP = 1000, 100
_OCI = "application/vnd.oci.image"

Files = dict[str, str]


def distribution(name: str, version: str, files: Files, entry_points: str = "") -> Files:
    """What a wheel holds, which is also what pip leaves in site-packages."""
    info = f"{name}-{version}.dist-info"
    described = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": entry_points,
    }
    return described | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*described, f"{info}/RECORD"])}


def wheel(files: Files) -> bytes:
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    return packed.getvalue()


@contextmanager
def own_tag() -> Iterator[str]:
    """A tag for `add_layer`, which is removed afterwards."""
    tag = f"lab.test/layered-{secrets.token_hex(4)}:1"
    try:
        yield tag
    finally:
        subprocess.run(["ctr", "images", "rm", tag], capture_output=True)


def add_layer(tag: str, files: Mapping[str, str | bytes], base: str = "kernel-py", **config: object) -> None:
    """Point the tag at the base with those files. They and their folders belong to the kernel's user."""
    folders = sorted({str(folder) for path in files for folder in PurePosixPath(path).parents[:-1]})
    contents = {path: each.encode() if isinstance(each, str) else each for path, each in files.items()}
    layer = _tar(dict.fromkeys(folders) | contents)
    with tarfile.open(images.archive(base)) as built:
        size, described = built.getmember("layer.tar").size, built.extractfile("config.json")
        assert described
        image = json.load(described)
    blobs: dict[str, bytes | None] = {}

    def stored(kind: str, content: bytes) -> Json:
        blobs[f"blobs/sha256/{(digest := hashlib.sha256(content).hexdigest())}"] = content
        return {"mediaType": f"{_OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(content)}

    top = stored("layer.v1.tar", layer)
    layers = [top | {"digest": image["rootfs"]["diff_ids"][0], "size": size}, top]  # the node has the first
    image["rootfs"]["diff_ids"].append(top["digest"])
    image["config"] |= config
    manifest = {"schemaVersion": 2, "config": stored("config.v1+json", json.dumps(image).encode()), "layers": layers}
    named = stored("manifest.v1+json", json.dumps(manifest).encode())
    index = {"schemaVersion": 2, "manifests": [named | {"annotations": {"io.containerd.image.name": tag}}]}
    blobs |= {"index.json": json.dumps(index).encode(), "oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}
    subprocess.run(["ctr", "images", "import", "-"], input=_tar(blobs), check=True, stdout=subprocess.DEVNULL)


def _tar(entries: dict[str, bytes | None]) -> bytes:
    """An entry with no content is a folder."""
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for path, content in entries.items():
            entry = tarfile.TarInfo(path)
            entry.uid, entry.gid, entry.mode, entry.size = USER, GROUP, 0o755, len(content or b"")
            entry.type = tarfile.DIRTYPE if content is None else tarfile.REGTYPE
            tar.addfile(entry, io.BytesIO(content or b""))
    return packed.getvalue()
