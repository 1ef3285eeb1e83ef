"""An R kernel that has slept, beside one that has not, and what it says of the rest."""

import asyncio
import re
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest

from eg_proxies.messaging.kernel_code import CANNOT, KernelCodeError, is_saving_r, start_r
from eg_proxies.model.variables import Shortfall
from eg_proxies.saves.folder import FolderStore

from .r_kernels import RSCRIPT, r_kernel, woken

pytestmark = pytest.mark.skipif(not RSCRIPT, reason="needs R: run `make prepare ARGS=r` as root")

CASES = {
    name: tuple(code.split("# sleep\n"))
    for name, code in re.findall(
        r"^## (.*)\n((?:(?!## ).*\n)*)", Path(__file__).with_name("r_cases.txt").read_text(), re.M
    )
}


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """What each case shows with no sleep and after two, and what the user is told. All cases share their kernels."""

    async def before(kernel):
        for code, _ in CASES.values():
            await kernel.run(code)

    async def after(kernel):
        return {name: await kernel.output(code) for name, (_, code) in CASES.items()}

    async def awake():
        async with r_kernel(tmp_path_factory.mktemp("awake")) as kernel:
            await before(kernel)
            return await after(kernel)

    async def asleep():
        async with r_kernel(folder := tmp_path_factory.mktemp("asleep")) as kernel:
            await before(kernel)
            promised = await kernel.trial()
            save, _ = await kernel.save()
        async with r_kernel(folder) as kernel:
            await kernel.restore(save)
            save, _ = await kernel.save()
        async with r_kernel(folder) as kernel:
            restored = await kernel.restore(save)
            return await after(kernel), promised, restored

    async def both():
        expected, (found, *reports) = await asyncio.gather(awake(), asleep())
        return expected, found, reports

    return asyncio.run(both())


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_that_has_slept_behaves_as_one_that_has_not(outputs, name):
    expected, found, _ = outputs
    assert expected[name] and "ERROR" not in expected[name]
    assert found[name] == expected[name]


def test_the_trial_promises_what_the_wake_delivers(outputs):
    promised, restored = outputs[2]
    assert (promised.left_out, restored.left_out, restored.remarks) == ((), (), ())
    assert promised.count == restored.count > 50


async def test_a_save_shows_nothing_and_leaves_the_kernel_as_it_was(tmp_path):
    async with r_kernel(tmp_path) as kernel:
        await kernel.run(
            "big <- runif(1e5); big[1] <- 1; e <- new.env(); e$a <- e$b <- runif(1e5); options(warn = 2); 42"
        )
        await kernel.trial()
        await kernel.save()
        assert kernel.heard == []
        assert (
            await kernel.run(".Last.value; class(e$a); environment(quit)$execution_count") == '[1] 42[1] "numeric"[1] 2'
        )
        # R prints a line if it has to copy a vector in order to change it.
        assert await kernel.run("invisible(tracemem(big)); big[1] <- 0") == ""


async def test_a_save_leaves_a_shared_data_table_changing_in_place(tmp_path):
    async with r_kernel(tmp_path) as kernel:
        await kernel.run("one <- data.table::data.table(q = runif(1e4)); both <- list(one, one); options(warn = 2)")
        await kernel.save()
        assert await kernel.run("invisible((function(d) d[, new := 1])(one)); cat(names(both[[2]]))") == "q new"


async def test_the_execution_count_goes_on_and_on_wake_is_called(tmp_path):
    async with woken(tmp_path, "on_wake <- function() { woke <<- TRUE; message('connected') }") as (kernel, told):
        assert told.remarks == ("on_wake(): connected",)
        assert await kernel.run("woke; environment(quit)$execution_count") == "[1] TRUE[1] 2"
        await kernel.run("on_wake <- function() stop('no database')")
        save, _ = await kernel.save()
        assert (await kernel.restore(save)).remarks == ("on_wake() failed: no database",)


async def test_an_on_wake_that_hangs_is_stopped(tmp_path):
    async with r_kernel(tmp_path) as kernel:
        await kernel.run("x <- 1; on_wake <- function() Sys.sleep(600)")
        save, _ = await kernel.save()
        told = await kernel.restore(save, seconds=6)
        assert (told.count, told.remarks) == (2, ("on_wake() hung, and was stopped.",))
        assert await kernel.run("x") == "[1] 1"


async def test_connections_and_pointers_are_named(tmp_path):
    code = """
        log <- file("log.txt", "w"); writeLines("not flushed", log); logger <- list(to = log)
        closed <- file("other.txt", "w"); close(closed)
        pointer <- pbdZMQ::zmq.ctx.new(); model <- list(weights = 1:3, handle = pointer); fine <- 1
    """
    async with woken(tmp_path, code, must_be_whole=True) as (kernel, told):
        assert dict(told.left_out) == {
            "log": "a connection",
            "logger": "holds a connection",
            "pointer": "an external pointer",
            "model": "kept without its external pointers",
        }
        assert await kernel.run("cat(setdiff(ls(), 'connection_file'), model$weights)") == "fine model pid range 1 2 3"
        assert (tmp_path / "log.txt").read_text() == "not flushed\n"


async def test_a_trial_sees_to_the_end_of_a_value_with_many_environments(tmp_path):
    async with r_kernel(tmp_path) as kernel:
        await kernel.run("""
            many <- function(last) c(replicate(1500, new.env()), list2env(list(last = last)))
            link <- NULL; for (i in 1:5e4) link <- list2env(list(rest = link))
            deep <- many(link); logs <- many(file("log.txt", "w")); fine <- many(runif(1e6)); rm(link)
        """)
        told = await kernel.trial()
        assert dict(told.left_out) == {"deep": "nested too deeply", "logs": "holds a connection"}
        assert 8e6 < told.size < 9e6


async def test_an_open_graphics_device_is_named_and_its_file_is_finished(tmp_path):
    async with r_kernel(tmp_path) as kernel:
        await kernel.run("plot(1)")
        assert (await kernel.trial()).ended == ()
        await kernel.run("pdf('p.pdf'); plot(1:3)")
        assert (await kernel.trial()).ended == ("graphics device p.pdf",)
        assert not (tmp_path / "p.pdf").read_bytes().endswith(b"%%EOF\n")
        await kernel.run("large <- runif(1e6)")
        assert (await kernel.save(must_be_whole=True, max_save_size="1Mi"))[0] is None
        assert (await kernel.trial()).ended == ("graphics device p.pdf",)
        save, _ = await kernel.save()
        assert (tmp_path / "p.pdf").read_bytes().endswith(b"%%EOF\n")
        assert (await kernel.restore(save)).ended == ("graphics device p.pdf",)


def install_package(folder):
    (source := folder / "source/tiny/R").mkdir(parents=True, exist_ok=True)
    (source / "f.R").write_text("triple <- function(x) 3 * x")
    (source.parent / "NAMESPACE").write_text("export(triple)")
    (source.parent / "DESCRIPTION").write_text("Package: tiny\nVersion: 1.0\n")
    (folder / "library").mkdir(exist_ok=True)
    options = ["--no-docs", "--no-test-load", "--no-byte-compile", "-l", folder / "library"]
    subprocess.run([Path(RSCRIPT).with_name("R"), "CMD", "INSTALL", *options, source.parent], check=True)


async def test_a_missing_package_costs_only_what_needs_it_and_a_late_restore_brings_that(tmp_path):
    install_package(tmp_path)
    code = """
        .libPaths("library"); library(tiny); state <- new.env(); fine <- list(state)
        needy <- list(state, triple); box <- new.env(); box$f <- triple; boxes <- list(box)
    """
    there, away = tmp_path / "library/tiny", tmp_path / "away"
    async with woken(tmp_path, code, lambda: there.rename(away)) as (kernel, told):
        lacked = dict.fromkeys(["needy", "box", "boxes"], "package tiny is not in the new pod")
        assert dict(told.left_out) == lacked | {"package tiny": "it is not in the new pod"}
        assert told.count == 2
        away.rename(there)
        await kernel.run("boxes <- 'mine'")
        told = await kernel.restore(kernel.saved, kernel.missing)
        assert (told.count, told.left_out) == (2, (("boxes", "the name boxes is in use: rename or delete it"),))
        assert await kernel.run("cat(identical(needy[[1]], state), box$f(1), triple(2), boxes)") == "TRUE 3 6 mine"


async def test_an_upgrade_of_a_package_that_irkernel_has_loaded_takes_effect(tmp_path):
    code = """
        dir.create("library"); .libPaths("library")
        file.copy(find.package(c("cli", "jsonlite")), "library", recursive = TRUE)
        for (meta in Sys.glob("library/*/Meta/package.rds")) {
            about <- readRDS(meta); about$DESCRIPTION[["Version"]] <- "99.0"; saveRDS(about, meta)
        }
    """
    async with woken(tmp_path, code) as (kernel, told):
        assert told.left_out == ()
        assert await kernel.run("cat(getNamespaceVersion('cli'), getNamespaceVersion('jsonlite'))") == "99.0 99.0"
        assert await kernel.run("data.frame(a = 7)") == "  a\n1 7"
        assert (await kernel.save(must_be_whole=True))[1].left_out == ()


async def test_a_value_that_falls_short_keeps_the_kernel_awake_or_is_named(tmp_path):
    async with r_kernel(tmp_path) as kernel:
        await kernel.run("small <- 1; deep <- list(); for (i in 1:2e5) deep <- list(deep)")
        save, told = await kernel.save(must_be_whole=True)
        assert (save, told.shortfall, told.left_out) == (None, Shortfall.VALUE, (("deep", "nested too deeply"),))
        await kernel.run("rm(deep); large <- runif(1e6)")
        save, told = await kernel.save(must_be_whole=True, max_save_size="1Mi")
        assert (save, told.shortfall) == (None, Shortfall.ROOM)
        save, told = await kernel.save(max_save_size="1Mi")
        await kernel.run("rm(small, large)")
        assert dict((await kernel.restore(save)).left_out) == {"large": "too large: a save holds 1Mi"}
        assert await kernel.run("cat(small, exists('large'))") == "1 FALSE"


async def test_shared_vectors_are_saved_and_loaded_once_and_a_save_needs_no_memory(tmp_path):
    code = """
        frame <- data.frame(a = runif(5e6), b = runif(5e6)); alias <- frame; more <- cbind(frame, c = 1L)
        folds <- lapply(1:20, function(i) list(i = i, data = frame)); column <- frame$a; own <- runif(5e6)
        predictor <- (function(data) { force(data); function() nrow(data) })(frame)
        invisible(gc())
    """
    async with r_kernel(tmp_path) as kernel:
        await kernel.run(code)
        before = kernel.memory()
        Path(f"/proc/{kernel.process.pid}/clear_refs").write_text("5")  # noqa: ASYNC240
        save, told = await kernel.save(must_be_whole=True, memory_limit=before * 5 // 4)
        assert kernel.memory("VmHWM") < 1.1 * before
        assert 140e6 < told.size < save.size < 141e6
    async with r_kernel(tmp_path) as kernel:
        await kernel.restore(save)
        assert kernel.memory("VmHWM") < 1.1 * before
        assert await kernel.run("invisible(tracemem(own)); own[1] <- 0; predictor()") == "[1] 5000000"


async def test_a_save_that_is_called_off_frees_the_kernel(tmp_path):
    async with r_kernel(tmp_path) as kernel:
        await kernel.run("e <- new.env(); e$a <- e$b <- runif(1e7)")
        stalled = asyncio.Event()

        async def put(store, name, blocks, size):
            await anext(blocks), await anext(blocks)
            stalled.set()
            await asyncio.Event().wait()

        with patch.object(FolderStore, "put", put):
            saving = asyncio.ensure_future(kernel.save())
            await stalled.wait()
            saving.cancel()
        assert await kernel.run("cat(length(e$a), nrow(showConnections()))") == "10000000 1"  # IRkernel has that one
        assert (await kernel.save(must_be_whole=True))[1].count == 1


async def test_a_kernel_with_no_python_runs_on(tmp_path):
    async with r_kernel(tmp_path, starts=False, PYSPARK_PYTHON="/no/python") as kernel:
        with pytest.raises(KernelCodeError, match=CANNOT):
            await start_r(kernel.connection, "")
        assert not is_saving_r(kernel.connection.address)
        assert await kernel.run("6 * 7") == "[1] 42"
