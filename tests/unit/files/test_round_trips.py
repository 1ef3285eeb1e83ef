"""What a kernel did to its disk is what the next pod's disk shows."""

import os
import random
import resource
import shutil
import socket
from contextlib import suppress

import pytest

from eg_proxies.in_kernel.files.disk import HEAD_START
from eg_proxies.in_kernel.files.saving import BATCH
from eg_proxies.in_kernel.reasons import NotWhole

from .pods import described, write

NAMES = ["a", "b", "c", "two\nlines", "é *", os.fsdecode(b"\xff\xfe"), "-" * 255]
ID = "3f2b8a10-7c1d-4e55-9a0b-5d6e7f809a1b"


def act(root, chance):
    """One of the things that a cell may do. Many are refused, as they would be for a user."""
    folders = [root, *(each for each in sorted(root.rglob("*")) if each.is_dir() and not each.is_symlink())]
    path, other = (chance.choice(folders) / chance.choice(NAMES) for _ in range(2))
    is_plain = not path.is_symlink() and not path.is_fifo()
    content = chance.randbytes(chance.choice([0, 1, 100, 100, BATCH, BATCH + 1]))
    actions = [
        *[path.mkdir] * 3,
        *[lambda: is_plain and path.write_bytes(content)] * 3,
        lambda: is_plain and os.truncate(path, 2**20 + 5),
        lambda: is_plain and path.chmod(chance.choice([0o500, 0o555, 0o700, 0o751, 0o1777])),
        lambda: os.utime(path, ns=(0, chance.randrange(-(10**17), 10**19)), follow_symlinks=False),
        lambda: path.symlink_to(chance.choice(NAMES)),
        lambda: os.mkfifo(path),
        lambda: other.is_file() and not other.is_symlink() and os.link(other, path),
        lambda: other.is_file() and other.rename(path),
        lambda: shutil.rmtree(path) if is_plain and path.is_dir() else path.unlink(),
        lambda: (shutil.rmtree(path) if is_plain and path.is_dir() else path.unlink(), other.mkdir()),
    ]
    with suppress(OSError):
        chance.choice(actions)()


@pytest.mark.parametrize("seed", [*range(15), 33, 302])
def test_random_work_on_a_random_image_outlasts_three_pods(pod, seed):
    def image(root):
        chance = random.Random(seed)
        for _ in range(50):
            act(root, chance)
        for path in root.rglob("*"):
            os.utime(path, ns=(0, 5), follow_symlinks=False)

    chance, current = random.Random(-seed - 1), pod(image)
    for _ in range(3):
        for _ in range(40):
            act(current.root, chance)
        saved = current.save()
        woken = pod(image).restore(saved)
        assert (current.lost, woken.lost, len(saved) <= current.estimate) == ({}, {}, True)
        assert described(woken.root) == described(current.root)
        assert woken.files.count == current.report["count"]
        current = woken


def test_an_idle_kernel_has_nothing_to_save(pod):
    folders = ["tmp/Rtmp1a", "home/.cache", "conda/pkgs", "lib/__pycache__", "home/.ipython/profile_default"]
    first = pod({f"{each}/urls.txt": "" for each in folders} | {"lib/old.py": ""})
    written = [
        *(f"tmp/{name}" for name in (f"kernel-{ID}_ab_d1234.json", f"spark-{ID}/x", "hsperfdata_ada/1")),
        "tmp/Rtmp1a/kernel-mine_1a2b3c4d5e.json",
        "home/.cache/pip/http/x",
        "conda/pkgs/numpy/x",
        "home/.ipython/profile_default/history.sqlite",
        "lib/__pycache__/old.cpython-311.pyc",
    ]
    write(first.root, dict.fromkeys(written, "x"))
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(first.root / "tmp/socket"))
    assert pod().restore(first.save()).texts() == {}
    assert first.report == {"count": 0, "size": 0, "has_packages": False}
    assert pod({"a/b": ""}, {"token": ""}).save() == b""


def test_on_overlayfs_a_folder_that_was_never_copied_up_is_not_entered(pod):
    first = pod({"untouched/unseen": "", "copied/seen": ""})
    write(first.root, {"untouched/unseen": "new", "copied/seen": "new"})
    (first.root / "copied").chmod(0o755)
    first.disk = first.disk._replace(is_overlay=True, container_began=first.disk.kernel_began + HEAD_START)
    assert pod().restore(first.save()).texts() == {"copied/seen": "new"}


def test_names_like_those_of_caches_are_saved_elsewhere(pod):
    mine = ["work/pip/x", "work/pkgs/x", "tmp/kernel-rbf.json", "work/history.sqlite", "home/.cache/huggingface/x"]
    write((first := pod()).root, dict.fromkeys(mine, "x"))
    assert pod().restore(first.save()).texts() == dict.fromkeys(mine, "x")


def test_what_the_new_pods_entrypoint_has_made_stays(pod):
    first = pod({"tmp/gone": ""}, {"tmp/token": "old", "tmp/agent-1/key": ""})
    (first.root / "tmp/gone").unlink()
    woken = pod({"tmp/gone": ""}, {"tmp/token": "new", "tmp/agent-2/key": ""}).restore(first.save())
    assert woken.texts() == {"tmp/token": "new", "tmp/agent-2/key": ""}


def test_a_removed_package_goes_with_the_bytecode_that_the_new_kernel_wrote(pod):
    first, woken = pod({"lib/gone/__init__.py": ""}), pod({"lib/gone/__init__.py": ""})
    shutil.rmtree(first.root / "lib/gone")
    write(woken.root, {"lib/gone/__pycache__/__init__.cpython-311.pyc": ""})
    assert list(described(woken.restore(first.save()).root)) == ["lib"]


def test_volumes_are_neither_read_nor_written_nor_emptied(pod):
    image = {"home/sample": "", "data/inner/sample": ""}
    first = pod(image | {"old/x": ""}, mounts=["/old"])
    write(first.root, {"old/y": "", "home/notes": "mine"})
    (first.root / "home/sample").unlink()
    shutil.rmtree(first.root / "data")
    woken = pod(image, mounts=["/home", "/data/inner"]).restore(first.save())
    assert (woken.texts(), woken.lost) == (image, {"/home/notes": "a volume is mounted there now"})


def test_a_volume_that_ends_with_its_pod_is_named_if_the_kernel_has_a_file_in_it(pod):
    prepared = {"used/deep/given": "", "unused/given": "", "unused/inner/given": "", "tmp/given": "", "links/a": ""}
    first = pod({}, prepared, mounts=["/unused/inner"], scratch=["/used", "/links", "/unused", "/tmp", "/out/of/reach"])
    write(first.root, {"used/deep/mine": "", "unused/inner/mine": "", "tmp/ipykernel_7/cell.py": ""})
    (first.root / "links/data").symlink_to("/data")
    assert pod({}).restore(first.save()).texts() == {}
    assert first.lost == dict.fromkeys(["the files in /links", "the files in /used"], "that volume ends with its pod")


def test_shared_memory_comes_back_without_what_belongs_to_a_process_and_replaces_nothing(pod):
    def fresh(**options):
        return pod({}, {"dev/null": "", "dev/shm/given": "new"}, mounts=["/dev"], **options)

    write((first := fresh()).root, {"dev/shm/sem.loky-7-abc": "", "dev/shm/__KMP_REGISTERED_LIB_7_1000": ""})
    assert first.save() == b""
    write(first.root, {"dev/shm/cache/x.npy": "mine", "dev/shm/given": "old", "dev/null": "no file"})
    woken = fresh().restore(saved := first.save())
    assert woken.texts() == {"dev/null": "", "dev/shm/given": "new", "dev/shm/cache/x.npy": "mine"}
    assert woken.lost == {"/dev/shm/given": "the new pod has something else there"}
    restarted = fresh(scratch=["/dev/shm"]).restore(saved)
    assert restarted.texts() == {"dev/null": "", "dev/shm/given": "new"}
    assert restarted.lost == {"the files in /dev/shm": "that volume ends with its pod"}


@pytest.mark.parametrize("is_same_image", [True, False])
def test_nothing_is_written_through_a_link(pod, is_same_image):
    def image(root):
        write(root, {"volume/file": "theirs"})
        (root / "work").symlink_to("volume")
        (root / "note").symlink_to("volume/file")

    write((first := pod({"volume/file": "theirs"})).root, {"work/file": "mine", "note": "mine"})
    woken = pod(image, mounts=["/volume"]).restore(first.save(), is_same_image)
    assert woken.texts() == {"volume/file": "theirs", "note": "mine"} | ({"work/file": "mine"} if is_same_image else {})
    assert list(woken.lost) == ([] if is_same_image else ["/work/file"])


def test_a_file_that_the_new_kernel_has_open_is_replaced_and_not_overwritten(pod):
    first, woken = pod({"lib.so": "old"}), pod({"lib.so": "old"})
    write(first.root, {"lib.so": "new"})
    with (woken.root / "lib.so").open() as mapped:
        assert (woken.restore(first.save()).texts(), mapped.read()) == ({"lib.so": "new"}, "old")


def test_a_sparse_file_stays_sparse(pod):
    with ((first := pod()).root / "disk").open("wb") as file:
        os.pwrite(file.fileno(), b"middle", 2**33)
        file.truncate(2**34)
    saved = first.save()
    with (pod().restore(saved).root / "disk").open("rb") as file:
        status = os.fstat(file.fileno())
        assert (os.pread(file.fileno(), 7, 2**33), status.st_size) == (b"middle\0", 2**34)
    assert max(len(saved), first.report["size"], status.st_blocks * 512) < 2**20


def test_files_that_change_during_the_save_are_whole_or_gone(pod):
    write((first := pod()).root, {"grows": "1", "shrinks": "1" * 2 * BATCH, "goes": "", "becomes a pipe": ""})

    def meanwhile():
        write(first.root, {"grows": "2" * 2 * BATCH, "shrinks": "2"})
        (first.root / "goes").unlink()
        (first.root / "becomes a pipe").unlink()
        os.mkfifo(first.root / "becomes a pipe")

    assert pod().restore(first.save(meanwhile=meanwhile)).texts() == {"grows": "2" * 2 * BATCH, "shrinks": "2"}
    assert (first.report["count"], list(first.lost)) == (2, ["/becomes a pipe"])


def test_what_cannot_be_read_is_named_and_keeps_no_kernel_awake(pod):
    write((first := pod()).root, {"secret": "", "shut/x": "", "open": ""})
    for name in ("secret", "shut"):
        (first.root / name).chmod(0)
    assert pod().restore(first.save(must_be_whole=True)).texts() == {"open": ""}
    assert first.lost == dict.fromkeys(["/secret", "/shut"], "it cannot be read: permission denied")


def test_the_largest_files_give_way_when_room_is_short(pod):
    write((first := pod()).root, {"huge": "x" * 2**21, "large": "x" * 2**19, "small": "x"})
    os.link(first.root / "huge", first.root / "same")
    assert set(pod().restore(first.save(room=2**20)).texts()) == {"large", "small"}
    assert (first.lost, first.report["count"]) == ({"/huge": "no room", "/same": "no room"}, 2)
    assert (first.save(room=10), first.lost) == (b"", {"the files": "no room"})
    with pytest.raises(NotWhole):
        first.save(room=2**20, must_be_whole=True)


def test_a_file_that_outgrows_the_room_is_named_and_the_earlier_ones_are_kept(pod):
    write((first := pod()).root, {"log": "x" * 2**19, "small": "x"})
    saved = first.save(room=2**21, meanwhile=lambda: write(first.root, {"log": "x" * 2**22}))
    assert (pod().restore(saved).texts(), first.lost) == ({"small": "x"}, {"/log": "no room"})


def test_a_file_that_the_disk_refuses_is_named_and_a_retry_spares_newer_work(pod):
    write((first := pod()).root, {"a": "x" * 2**20, "b": "y" * 2**21, "notes": "old"})
    saved, woken, limits = first.save(), pod({"a": "image"}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        woken.restore(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert woken.lost == dict.fromkeys(["/a", "/b"], "it cannot be written: file too large")
    assert (woken.texts(), woken.files.is_missing) == ({"a": "image", "notes": "old"}, True)

    write(woken.root, {"notes": "new", "more": "new"})
    assert woken.restore(saved, is_late=True).texts() == first.texts() | {"notes": "new", "more": "new"}
    assert (woken.lost, woken.files.is_missing, woken.files.count) == ({}, False, 2)


def test_a_folder_of_the_image_that_was_moved_without_a_copy_is_named(pod):
    image = {"samples/a/rows.csv": "a", "samples/b/rows.csv": "b", "samples/b/deep/x": "x"}
    first = pod(image)
    (first.root / "samples/b").rename(first.root / "mine")
    woken = pod(image).restore(first.save())
    assert sorted(woken.lost) == ["/mine/deep", "/mine/rows.csv"]
