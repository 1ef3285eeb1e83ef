"""What someone gains who can read or write the store of saves, and that each stored version still opens."""

import asyncio
import hashlib
import shutil
import stat
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.variables import Save
from eg_proxies.saves.file_format import (
    BLOCK_SIZE,
    DAMAGED,
    HEADER_SIZE,
    TAG_SIZE,
    Header,
    fingerprint,
    found,
    sealed,
    verified,
)
from eg_proxies.saves.folder import FolderStore
from eg_proxies.saves.store import MISSING, SaveError, SaveLost

from .shells import saves_of, shell

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAME = "lab/one.save"
BLOCKS = [bytes([number]) * BLOCK_SIZE for number in range(3)] + [b"the end"]
STORED_BLOCK = BLOCK_SIZE + TAG_SIZE


async def written(secret="secret", kernel="kernel", blocks=BLOCKS):
    """Return a file's bytes, and what its session would hold."""

    async def each_block():
        for block in blocks:
            yield block

    header = Header(fingerprint(kernel), GatewayIdentity("instance", "address", "", False))
    key = header.key_from(secret)
    data = b"".join([chunk async for chunk in sealed(header, key, each_block())])
    return data, Save("", NAME, sum(map(len, blocks)), 2, key)


def plain(blocks=BLOCKS):
    """Return a valid file of version 1, as anyone could make it."""
    data = (FIXTURES / "variables-v1.save").read_bytes()[:HEADER_SIZE]
    checksum = zlib.crc32(data)
    for block in blocks:
        data += block + (checksum := zlib.crc32(block, checksum)).to_bytes(4, "big")
    return data


@pytest.fixture
def holding(tmp_path):
    def store_of(data):
        (tmp_path / "lab").mkdir(exist_ok=True)
        (tmp_path / NAME).write_bytes(data)
        return FolderStore(str(tmp_path))

    return store_of


async def passed_before_refusal(store, save):
    passed = []
    with pytest.raises(SaveLost, match=DAMAGED):
        async for block in verified(store, save, "kernel"):
            passed.append(block)
    assert passed == BLOCKS[: len(passed)]
    return len(passed)


def flip(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position:][1:]


def with_blocks(*numbers, of=None):
    def change(data):
        blocks = ((of or data)[HEADER_SIZE + number * STORED_BLOCK :][:STORED_BLOCK] for number in numbers)
        return data[:HEADER_SIZE] + b"".join(blocks) + data[HEADER_SIZE + 3 * STORED_BLOCK :]

    return change


CUTS = {
    "empty": lambda data: b"",
    "cut by a byte": lambda data: data[:-1],
    "cut after a block": lambda data: data[: HEADER_SIZE + STORED_BLOCK],
    "closed after a block": lambda data: data[: HEADER_SIZE + STORED_BLOCK] + data[-TAG_SIZE:],
    "a block missing": with_blocks(0, 2),
    "extended by a byte": lambda data: data + b"\0",
    "extended by a block": with_blocks(0, 1, 2, 2),
    "its closing tag": flip(-1),
    "its header's padding": lambda data: data[: HEADER_SIZE - 1] + b"\n" + data[HEADER_SIZE:],
    "its owner": lambda data: data.replace(b'"instance": "instance"', b'"instance": "imposter"'),
    "an older version": lambda data: data.replace(b'"version": 2', b'"version": 1'),
    "a newer version": lambda data: data.replace(b'"version": 2', b'"version": 3'),
    "a header of nothing but brackets": lambda data: b"[" * HEADER_SIZE + data[HEADER_SIZE:],
    "a salt that is no text": lambda data: (
        data.replace(b'"salt": "', b'"salt":0,"x":"')[:HEADER_SIZE] + data[HEADER_SIZE:]
    ),
    "plain": lambda data: plain(),
    "plain and as long": lambda data: plain().ljust(len(data)),
}


@pytest.mark.parametrize("start", [7, BLOCK_SIZE - 1, BLOCK_SIZE])
@pytest.mark.parametrize("stop", [BLOCK_SIZE, BLOCK_SIZE + 1, 3 * BLOCK_SIZE - 1, 3 * BLOCK_SIZE, 3 * BLOCK_SIZE + 2])
async def test_after_a_restart_all_but_the_variables_is_read(holding, start, stop):
    data, save = await written()

    async def read(only_files):
        wanted = replace(save, only_files=only_files, files_end=start, closing_at=stop)
        return b"".join([block async for block in verified(holding(data), wanted, "")])

    whole = await read(only_files=False)
    assert (len(whole), await read(only_files=True) == whole[:start] + whole[stop:]) == (save.size, True)


@pytest.mark.parametrize("change", CUTS.values(), ids=CUTS)
async def test_a_file_with_another_size_header_or_version_is_no_rescue_and_gives_the_kernel_nothing(holding, change):
    data, save = await written()
    assert await found(holding(data), "", NAME, "secret") == replace(save, files_end=save.size)
    store = holding(change(data))
    assert await passed_before_refusal(store, save) == 0
    with pytest.raises(SaveLost, match=DAMAGED):
        await found(store, "", NAME, "secret")


@pytest.mark.parametrize(
    ("change", "passed"),
    [
        (flip(HEADER_SIZE), 0),
        (flip(HEADER_SIZE + 2 * STORED_BLOCK - 1), 1),
        (flip(-TAG_SIZE - 1), 3),
        (with_blocks(0, 2, 1), 1),
        (with_blocks(0, 1, 1), 2),
    ],
)
async def test_the_kernel_gets_nothing_from_the_first_changed_block_on(holding, change, passed):
    data, save = await written()
    assert await passed_before_refusal(holding(change(data)), save) == passed


@pytest.mark.parametrize("other", [{"secret": "other"}, {"secret": "other", "kernel": "other"}, {}])
async def test_no_other_file_or_block_passes_although_it_holds_the_same(holding, other):
    """The last is another rescue of the same pod."""
    (data, save), (others, _) = await written(), await written(**other)
    assert await passed_before_refusal(holding(others), save) == 0
    assert await passed_before_refusal(holding(with_blocks(0, 1, 2, of=others)(data)), save) == 0


async def test_another_pods_rescue_is_refused(holding):
    with pytest.raises(SaveLost, match=DAMAGED):
        await found(holding((await written("other"))[0]), "", NAME, "secret")


async def test_a_plain_file_opens_only_as_its_session_says_and_its_checksums_allow(holding):
    save = Save("", NAME, sum(map(len, BLOCKS)), 1, "")
    assert [block async for block in verified(holding(plain()), save, "kernel")] == BLOCKS
    assert await passed_before_refusal(holding(flip(-9)(plain())), save) == 3
    with pytest.raises(SaveLost, match=DAMAGED):
        await anext(verified(holding(plain()), save, "another kernel"))


async def test_a_missing_file_is_lost_and_a_newer_gateways_is_kept(holding):
    data, save = await written()
    with pytest.raises(SaveLost, match=MISSING):
        await anext(verified(holding(data), replace(save, name="lab/other.save"), "kernel"))
    with pytest.raises(SaveError, match="a newer eg-proxies saved them") as raised:
        await anext(verified(holding(data), replace(save, version=3), "kernel"))
    assert raised.value.is_stores_fault


async def test_neither_a_file_nor_its_name_tells_of_the_notebook_its_user_or_its_kernel(tmp_path):
    kernel_id = "7c0ffee0-1111-4222-8333-444455556666"
    async with shell(tmp_path) as kernel:
        await kernel.run("password = 'hunter2' * 2**19  # a remark")
        first, _ = await kernel.save()
        second, _ = await saves_of(kernel.stores, "lovelace", kernel_id).rescue(kernel.pod(), "secret")
    for save in (first, second):
        file = tmp_path / "saves" / save.name
        assert [stat.S_IMODE(each.stat().st_mode) for each in (file, *file.parents[:2])] == [0o600, 0o700, 0o700]
        seen = save.name.encode() + file.read_bytes()
        digests = (hashlib.sha256(user).hexdigest()[:16] for user in (b"ada", b"lovelace"))
        for words in ("password", "hunter2", "a remark", "lovelace", kernel_id[:8], save.key, "secret", *digests):
            assert words.encode() not in seen
        assert len(zlib.compress(seen, 1)) > save.size


async def test_a_late_restore_that_meets_a_changed_block_leaves_no_variable_bound(tmp_path):
    async with shell(tmp_path) as first, shell(tmp_path) as second:
        await first.run("small = 1; large = b'x' * 5 * 2**20")
        save, _ = await first.save()
        file = tmp_path / "saves" / save.name
        await asyncio.to_thread(lambda: file.write_bytes(flip(-99)(file.read_bytes())))
        with pytest.raises(SaveLost, match=DAMAGED):
            await second.restore(save, ())
        await second.run("assert not {'small', 'large'} & {*globals()}")


@pytest.mark.parametrize(
    ("version", "overhead", "key"),
    [(1, 4, ""), (2, 32, "94a778866ad08e002ea5141d6effa3be6f6a969e3ecaf0f986680c513119e3c7")],
)
async def test_a_save_of_each_version_opens_whole(tmp_path, version, overhead, key):
    """No fixture is ever made again. Each holds code for Python 3.11, which another version must name and not run."""
    (tmp_path / "lab").mkdir()
    shutil.copy(FIXTURES / f"variables-v{version}.save", file := tmp_path / NAME)
    async with shell(tmp_path) as kernel:
        told = await kernel.restore(
            Save(str(tmp_path), NAME, file.stat().st_size - HEADER_SIZE - overhead, version, key)
        )
        await kernel.run("import sys\nassert part.base is array and held[0] is array and error.args == (1,)")
        await kernel.run("assert os.environ['SAVED'] == '1' and objects[0] is held")
        await kernel.run("rate = 5\nassert Fee().get() == closure() == 5 if sys.version_info[:2] == (3, 11) else True")
    assert {why for _, why in told.left_out} <= {"its code is for another version of Python"}
