"""A file that is still open is whole on the disk after a flush, and can be written on."""

import bz2
import gc
import gzip
import logging.handlers
import lzma
import mmap
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from eg_proxies.in_kernel.files.open_files import flush_open_files, open_for_writing


@pytest.mark.parametrize("mode", ["wt", "at"])
@pytest.mark.parametrize("opener", [open, gzip.open, bz2.open, lzma.open])
def test_a_stream_is_readable_after_each_flush(tmp_path, opener, mode):
    def read():
        with opener(tmp_path / "rows", "rt") as file:
            return file.read()

    with opener(tmp_path / "rows", mode) as file, ThreadPoolExecutor() as other_thread:
        for expected in ("a", "aa"):
            file.write("a")
            other_thread.submit(flush_open_files).result()
            assert read() == expected
        flush_open_files()
        file.write("b")
    assert read() == "aab"


def test_a_zip_has_its_directory(tmp_path):
    with zipfile.ZipFile(tmp_path / "z", "w") as archive:
        archive.writestr("first", "1")
        flush_open_files()
        assert zipfile.Path(tmp_path / "z", "first").read_text() == "1"
        archive.writestr("second", "2")
    assert [each.read_text() for each in zipfile.Path(tmp_path / "z").iterdir()] == ["1", "2"]


def test_held_log_records_and_mapped_pages_are_on_the_disk(tmp_path):
    handler = logging.handlers.MemoryHandler(10, target=(target := logging.FileHandler(tmp_path / "log")))
    handler.handle(logging.makeLogRecord({"msg": "held", "levelno": logging.INFO}))
    (tmp_path / "map").write_text("old")
    with (tmp_path / "map").open("r+b") as file, mmap.mmap(file.fileno(), 3) as mapped:
        mapped[:] = b"new"
        flush_open_files()
        assert [(tmp_path / name).read_text() for name in ("log", "map")] == ["held\n", "new"]
    target.close()


def test_a_file_is_found_among_frozen_objects(tmp_path):
    with (tmp_path / "rows").open("w") as file:
        file.write("a")
        gc.freeze()
        flush_open_files()
        frozen = gc.get_freeze_count()
        gc.unfreeze()
        assert ((tmp_path / "rows").read_text(), frozen > 0) == ("a", True)


def test_a_pipe_is_not_flushed(tmp_path):
    reading, writing = os.pipe2(os.O_NONBLOCK)
    with os.fdopen(reading, "rb") as source, os.fdopen(writing, "wb") as pipe, (tmp_path / "file").open("w"):
        pipe.write(b"x")
        flush_open_files()
        assert source.read() is None


def test_only_a_file_that_is_open_for_writing_calls_for_a_flush(tmp_path):
    before = open_for_writing(os.getpid())
    with (tmp_path / "history.sqlite").open("w"), (tmp_path / "x").open("w") as written, (tmp_path / "x").open():
        assert open_for_writing(os.getpid()) - before == {written.fileno()}
