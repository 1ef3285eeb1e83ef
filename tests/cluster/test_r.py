"""The packaged r_managed, on Debian's IRkernel under Enterprise Gateway's R launcher."""

import socket

import pytest
from eglab import images, kube, node
from eglab.reach import listening_ports
from eglab.scenes import await_state, history, name_of, place_of, row, sleep
from eglab.waiting import until

WORK = r"""library(data.table); options(digits = 3); set.seed(1); Sys.setenv(STAGE = "two")
sales <- data.table(shop = sample(c(letters, "é", NA), 1e6, TRUE), day = as.Date("2020-01-01") + 0:999, sum = rexp(1e6))
fit <- lm(sum ~ day, sales[1:1e5]); totals <- sales[, .(sum = sum(sum)), keyby = shop]
dir.create("out"); setwd("out"); fwrite(totals, "totals.csv"); saveRDS(fit, cached <- tempfile())
log <- file("log.txt", "w"); writeLines("unflushed", log); system("sleep 600", wait = FALSE)
following <- local({ seed <- .Random.seed; value <- runif(1); .Random.seed <<- seed; value })"""
# This image lacks the tools that `install.packages` runs, so this copies a package under a library of the user's.
INSTALL = r"""dir.create(own <- Sys.getenv("R_LIBS_USER"), recursive = TRUE)
stopifnot(file.copy(find.package("data.table"), own, recursive = TRUE))
writeLines("TOKEN=secret", "~/.Renviron"); writeLines("result", "result.txt"); x <- 1"""


@pytest.fixture
def start(gateway):
    def start(**config):
        return gateway.start_kernel(gateway.spec("r", "r_managed", image_name=images.load("kernel-r"), **config))

    return start


def test_interrupt_restart_limit_and_delete(gateway, start):
    kernel = start(memory_limit="400Mi")
    notebook = gateway.notebook(kernel)
    assert notebook.run("x <- 6 * 7; cat(x, R.version$language)").text == "42 R"
    assert [row(gateway, kernel)[key] for key in ("memory_used", "saves_variables")] == [None, True]

    cell = notebook.execute("cat('began\\n'); flush.console(); Sys.sleep(600)")
    notebook.wait_for("stream", cell)
    assert gateway.interrupt(kernel).status == 204
    assert notebook.result(cell).reply["status"] != "ok"
    assert notebook.run("cat(x)").text == "42"

    # A port scan ends the launcher's listener, and the keeper then passes the signals on.
    first = kube.pod(kernel)
    for port in (ports := listening_ports(first)):
        socket.create_connection((first["status"]["podIP"], port)).close()
    until(lambda: len(listening_ports(first)) < len(ports), what="the listener to end")
    cell = notebook.execute("cat('began\\n'); flush.console(); Sys.sleep(600)")
    notebook.wait_for("stream", cell)
    assert gateway.interrupt(kernel).status == 204
    assert (notebook.result(cell).reply["status"], notebook.run("cat(x)").text) == ("abort", "42")

    assert gateway.restart(kernel).status == 200
    assert not node.live_pids(first)
    assert notebook.run("cat(exists('x'))").text == "FALSE"

    second = kube.pod(kernel)
    error = notebook.wait_for("error", notebook.execute("x <- runif(1e8)"))["content"]
    assert error["ename"] == "KernelOutOfMemory"
    assert "400Mi" in error["evalue"]
    until(lambda: [pod for pod in kube.pods(kernel) if pod["metadata"]["uid"] != second["metadata"]["uid"]])
    assert notebook.run("cat(6 * 7)").text == "42"

    third = kube.pod(kernel)
    assert len({pod["metadata"]["name"] for pod in (first, second, third)}) == 3
    assert gateway.delete(kernel).status == 204
    assert not node.live_pids(third)
    assert not kube.pods(kernel)


def test_an_idle_kernel_wakes_with_its_variables_settings_and_files(gateway, start):
    kernel = start(cull_idle_timeout=2)
    notebook = gateway.notebook(kernel)
    assert not notebook.run(WORK).errors
    await_state(gateway, kernel, "suspended")

    reopened = gateway.notebook(kernel)
    assert reopened.result(reopened.send("kernel_info_request")).reply["language_info"]["name"] == "R"
    assert not kube.pods(kernel)

    cell = notebook.run(
        """cat(identical(sales[, .(sum = sum(sum)), keyby = shop], totals), runif(1) == following, pi,
            Sys.getenv("STAGE"), nrow(fread("totals.csv")), readLines("log.txt"),
            identical(coef(readRDS(cached)), coef(fit)), basename(cached) %in% list.files(tempdir()))"""
    )
    assert (cell.text, cell.reply["execution_count"]) == ("TRUE TRUE 3.14 two 28 unflushed TRUE TRUE", 2)
    assert "state_kept" in cell.notices
    facts = ("Restored 5 variables", "3 files", "log (a connection)", "old pod: process sleep 600.")
    assert [fact for fact in facts if fact not in cell.stderr] == [], cell.stderr

    assert "5 variables" in notebook.run("%kernel").text
    sleep(gateway, kernel, notebook)
    assert notebook.run("cat(basename(cached) %in% list.files(tempdir()), file.exists(cached))").text == "TRUE TRUE"
    assert not [each for each in notebook.messages if "current_request" in str(each["content"])]


def test_a_child_that_computes_keeps_the_kernel_awake(gateway, start):
    kernel = start(cull_idle_timeout=4)
    notebook = gateway.notebook(kernel)
    assert not notebook.run("""system("sh -c 'until [ -e /tmp/stop ]; do :; done'", wait = FALSE)""").errors
    until(lambda: row(gateway, kernel)["kept_by"] == "background work", what="the child to keep the kernel", every=0.3)
    notebook.run("file.create('/tmp/stop')")
    await_state(gateway, kernel, "suspended")


def test_a_restart_keeps_files_and_packages_even_if_the_kernel_hangs(gateway, start):
    notebook = gateway.notebook(kernel := start())
    assert not notebook.run(INSTALL).errors
    notebook.wait_for("stream", notebook.execute("cat(1); flush.console(); suspendInterrupts(repeat {})"))
    assert gateway.restart(kernel).status == 200
    cell = notebook.run(
        "cat(exists('x'), readLines('result.txt'), Sys.getenv('TOKEN'), grepl('^/home', find.package('data.table')))"
    )
    assert cell.text == "FALSE result secret TRUE"

    notebook.run("log <- file('log.txt', 'w'); writeLines('unflushed', log)")
    assert gateway.restart(kernel).status == 200
    assert notebook.run("cat(readLines('log.txt'), readLines('result.txt'))").text == "unflushed result"


def test_a_drain_interrupts_the_cell_and_saves_the_kernel(gateway, start):
    notebook = gateway.notebook(kernel := start())
    running = notebook.execute("step <- 1; writeLines('kept', 'file'); cat(1); flush.console(); Sys.sleep(600)")
    notebook.wait_for("stream", running)
    kube.evict(kube.pod(kernel))
    until(lambda: history(gateway, kernel))
    cell = notebook.run("cat(step, readLines('file'))")
    assert (cell.text, "state_kept" in cell.notices, history(gateway, kernel)) == ("1 kept", True, [("end", "evicted")])

    # The kubelet stops a pod past its deadline with no word beforehand, so only the pod's own hook can tell.
    kube.patch("pods", *place_of(kube.pod(kernel)), {"spec": {"activeDeadlineSeconds": 1}})
    until(lambda: len(history(gateway, kernel)) == 2, 120)
    assert notebook.run("cat(step)").text == "1"


def test_a_kernel_at_four_fifths_of_its_limit_survives_its_own_save(gateway, start):
    notebook = gateway.notebook(kernel := start(memory_limit="600Mi"))
    fill = """words <- paste("word", 1:1e6); invisible(gc())
        used <- as.numeric(gsub("\\\\D", "", grep("VmRSS", readLines("/proc/self/status"), value = TRUE))) * 1024
        numbers <- runif((480 * 2^20 - used) / 8); alias <- list(numbers); total <- sum(numbers)"""
    assert not notebook.run(fill).errors
    sleep(gateway, kernel, notebook)
    assert (
        notebook.run("cat(sum(alias[[1]]) == total, length(numbers) > 3e7, words[1e6])").text
        == "TRUE TRUE word 1000000"
    )


def test_a_kernel_whose_helper_cannot_start_runs_and_says_that_it_loses_its_variables(gateway):
    """The launcher hands that variable to a shell, so its own listener starts."""
    spec = gateway.spec("r", "r_managed", image_name=images.load("kernel-r"), env={"PYSPARK_PYTHON": "env python"})
    notebook = gateway.notebook(kernel := gateway.start_kernel(spec))
    pod = name_of(kube.pod(kernel))
    refused = notebook.run("%kernel sleep")
    assert "Python 3.8" in refused.reply["evalue"]
    assert (row(gateway, kernel)["saves_variables"], name_of(kube.pod(kernel))) == (False, pod)
    assert notebook.run("x <- 42; cat(x)").text == "42"
    sleep(gateway, kernel, notebook, force=True)
    assert notebook.run("cat(exists('x'))").text == "FALSE"
