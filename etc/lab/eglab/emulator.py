"""Runs a command in a lab of its own, on an emulated machine that has cgroup v2 whatever the host has.

    python -m eglab.emulator COMMAND...

The machine boots Debian's kernel and has no network device. It sees the host's files read-only, and keeps
its changes in memory. QEMU and the kernel are fetched here, so that `make prepare` does not fetch them.
"""

import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from . import fetch, images
from .images import copy
from .paths import REPO, TOOLS

LINUX = TOOLS / "emulator/linux"
DISK = TOOLS / "emulator/disk/containerd.ext4"
KERNEL_PACKAGE = "linux-image-amd64"
# The guest cannot load a module on demand. Others need the first one, and do not list it as a dependency.
MODULES = [
    *("crc32c_generic", "virtio_pci", "9p", "9pnet_virtio", "overlay", "virtio_blk", "ext4"),
    *("veth", "bridge", "br_netfilter", "iptable_nat", "nft_compat", "nft_chain_nat", "xt_comment"),
]
# `panic=-1` and QEMU's `-no-reboot` make a failed boot end the emulator. The last two only save time.
BOOT_OPTIONS = "console=ttyS0 quiet panic=-1 mitigations=off init_on_alloc=0"
DEFAULT_TIMEOUT = 1800
LAB_DIR = "/scratch/eglab"  # in the guest

# Run in the folder that is to hold containerd's `root`, with an image's archive as its argument.
_IMPORT = """
    set -eu
    mount -t tmpfs tmpfs /run
    echo 'version = 2
    disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]' >config.toml
    containerd --config config.toml --root "$PWD/root" --log-level error &
    export CONTAINERD_ADDRESS=/run/containerd/containerd.sock
    timeout 60 sh -c 'until [ -S $CONTAINERD_ADDRESS ]; do sleep 0.1; done'
    ctr --namespace k8s.io images import "$0"
    kill $!
    wait
"""
# First on the guest's PATH. It links to the disk from containerd's usual root, which the harness reads too.
_CONTAINERD = """#!/bin/sh
    ln -sfn /scratch/disk /var/lib/containerd
    exec {} "$@"
"""


def install() -> None:
    fetch.apt("qemu-system-x86", "busybox-static", "e2fsprogs")
    fetch.once(LINUX, (KERNEL_PACKAGE, MODULES), _unpack_linux)
    fetch.once(DISK.parent, (images.archive("kernel-py").stat().st_mtime, _IMPORT), _make_disk)


def _unpack_linux() -> None:
    """Keep the kernel and the modules that we need. Installing the package would change how the host boots."""
    subprocess.run(["apt-get", "update", "-qq"], check=True)
    depends = subprocess.check_output(["apt-cache", "depends", KERNEL_PACKAGE], text=True)
    [version] = re.findall(r"linux-image-(\d\S+)", depends)
    with tempfile.TemporaryDirectory(dir=LINUX) as tmp:
        shutil.chown(tmp, "_apt")  # apt downloads as this user
        subprocess.run(["apt-get", "download", "-qq", f"linux-image-{version}"], cwd=tmp, check=True)
        subprocess.run(["dpkg-deb", "--extract", *Path(tmp).glob("*.deb"), tmp], check=True)
        copy(Path(tmp, f"boot/vmlinuz-{version}"), LINUX / "vmlinuz")
        subprocess.run(["busybox", "depmod", "-b", tmp, version], check=True)
        folder = Path("lib/modules", version)
        needed = ["modules.dep"]
        for line in (tmp / folder / "modules.dep").read_text().splitlines():
            files = line.replace(":", "").split()
            if Path(files[0]).stem in MODULES:
                needed += files
        for file in needed:
            copy(tmp / folder / file, LINUX / "root" / folder / file)


def _make_disk() -> None:
    """A disk of containerd's state with the kernel's image unpacked, which the guest would need minutes to do."""
    with tempfile.TemporaryDirectory(dir=DISK.parent) as tmp:
        private = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        subprocess.run([*private, "sh", "-c", _IMPORT, images.archive("kernel-py")], cwd=tmp, check=True)
        subprocess.run(["/usr/sbin/mkfs.ext4", "-q", "-d", Path(tmp, "root"), DISK, "2G"], check=True)


def _script(command: list[str], timeout: int) -> str:
    """What the guest runs once it has booted. The lab needs no stopping, since the machine is then switched off."""
    cluster = shlex.quote(str(REPO / "etc/lab/cluster"))
    return f"""
        export PATH=/scratch/bin:/usr/local/bin:/usr/bin:/bin HOME=/root LANG=C.UTF-8 TERM=dumb
        export LAB_TOOLS={shlex.quote(str(TOOLS))} LAB_DIR={LAB_DIR} LAB_START_TIMEOUT={timeout}
        export LAB_IMAGES=pause  # the disk has the kernel's image
        cd {shlex.quote(str(Path.cwd()))} || exit
        echo "Linux $(uname -r) has booted. Starting the lab, which takes some minutes."
        tail -F {LAB_DIR}/init.log 2>/dev/null &
        {cluster} up && {cluster} run {shlex.join(command)} && exit
        status=$?
        tail -n 8 {LAB_DIR}/kube-apiserver.log {LAB_DIR}/containerd.log {LAB_DIR}/kubelet.log | cut -c -300
        exit $status
    """


def _write_initramfs(target: Path, script: str) -> None:
    root = shutil.copytree(LINUX / "root", target.with_name("root"))
    copy("/bin/busybox", root / "bin/busybox")
    copy(REPO / "etc/lab/emulator-init", root / "init")
    (root / "modules").write_text(" ".join(MODULES))
    (root / "command").write_text(script)
    (root / "containerd").write_text(_CONTAINERD.format(shutil.which("containerd")))
    (root / "containerd").chmod(0o755)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    pack = ["busybox", "cpio", "-o", "-H", "newc", "-F", str(target)]
    subprocess.run(pack, input=names, text=True, cwd=root, capture_output=True, check=True)


def _qemu(initramfs: Path, status: Path) -> list[str]:
    return [
        *("setpriv", "--pdeathsig", "KILL"),  # the emulator ends with this process, even if this one is killed
        *("qemu-system-x86_64", "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
        *("-accel", "tcg", "-cpu", "Nehalem", "-m", "4G"),
        # The guest's clock counts instructions while it works, so a slow or busy host trips none of its timeouts.
        *("-icount", "shift=0"),
        *("-drive", f"file={DISK},format=raw,if=virtio,snapshot=on"),
        *("-kernel", str(LINUX / "vmlinuz"), "-initrd", str(initramfs), "-append", BOOT_OPTIONS),
        *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        *("-serial", "stdio", "-serial", f"file:{status}"),
    ]


def _show_until_it_ends(command: list[str], timeout: int) -> None:
    """Print each line of the machine's console, after the minutes and seconds since its start."""
    start = time.monotonic()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu:
        assert qemu.stdout
        limit = threading.Timer(timeout, qemu.kill)
        limit.start()
        try:
            for line in qemu.stdout:
                minutes, seconds = divmod(int(time.monotonic() - start), 60)
                print(f"{minutes:2}:{seconds:02} {line.decode(errors='replace').rstrip()}", flush=True)
        finally:
            limit.cancel()
            qemu.kill()
    if time.monotonic() - start >= timeout:
        sys.exit(f"The emulated machine was stopped after {timeout} s. EMULATOR_TIMEOUT gives it longer.")


def run(command: list[str], timeout: int) -> int:
    """Return the exit status of the command, or that of the lab's start if that fails."""
    with tempfile.TemporaryDirectory(prefix="eglab-emulator-") as tmp:
        initramfs, status = Path(tmp, "initramfs"), Path(tmp, "status")
        _write_initramfs(initramfs, _script(command, timeout))
        status.touch()
        print(f"Booting an emulated machine, which may run for {timeout} s.", flush=True)
        _show_until_it_ends(_qemu(initramfs, status), timeout)
        reported = status.read_text().strip()
    if not reported.isdigit():
        sys.exit("The emulated machine did not boot, or it ended before the command did.")
    return int(reported)


def main(command: list[str]) -> None:
    timeout = os.environ.get("EMULATOR_TIMEOUT", str(DEFAULT_TIMEOUT))
    if not command:
        sys.exit(__doc__)
    if not (timeout.isdecimal() and int(timeout)):
        sys.exit(f"EMULATOR_TIMEOUT is {timeout!r}. Write it in seconds, like {DEFAULT_TIMEOUT}.")
    if os.geteuid() != 0:
        sys.exit("The lab needs root.")
    if (platform.freedesktop_os_release()["ID"], platform.machine()) != ("debian", "x86_64"):
        sys.exit("The emulated machine needs Debian on x86-64, since it runs the host's programs on Debian's kernel.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # it cleans up as Ctrl-C does
    try:
        install()
        sys.exit(run(command, int(timeout)))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(sys.argv[1:])
