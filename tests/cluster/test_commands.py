"""`%kernel`, and memory limits that change while a kernel lives."""

import uuid

from eglab import images, kube, node
from eglab.gateway import MANAGER
from eglab.scenes import EAT_MEMORY, await_state, history, name_of, never_two_pods, quota, row, sleep
from eglab.session_stores import FileStore
from eglab.waiting import until

MIB = 2**20
UNSAVEABLE = "rows = (n for n in [7, 7]); assert next(rows); x = 1"
UNTIL_TOLD = "import os, time; print(flush=True)\nwhile not os.path.exists('/tmp/go'): time.sleep(0.01)"


def opened(gateway, code=UNSAVEABLE, env=None, **settings):
    kernel = gateway.start_kernel(gateway.spec("steered", **{"memory_limit": "300Mi"} | settings), **env or {})
    notebook = gateway.notebook(kernel)
    assert not notebook.run(code).errors
    return kernel, notebook


def answer(notebook, line, code):
    """What a command prints, which must be a notice with that code."""
    cell = notebook.run(line)
    assert (cell.reply["status"], cell.notices[-1]) == ("ok", code)
    return cell.text


def refusal(notebook, line, code="command_refused"):
    cell = notebook.run(line)
    assert (cell.reply.get("ename"), cell.notices[-1]) == ("KernelCommandError", code)
    return cell.reply["evalue"]


def limit_of(kernel):
    return node.memory_limit(kube.pod(kernel)) // MIB


def test_it_shows_the_kernel_without_waking_it(gateway):
    kernel, notebook = opened(gateway)
    shown = answer(notebook, "\n  %kernel  \n", "status")
    for fact in (name_of(kube.pod(kernel)), "300Mi", "8Gi", "1 h", "1 variable", "rows"):
        assert fact in shown
    assert notebook.run("next(rows)").text == "7"
    sleep(gateway, kernel, notebook)
    assert "1 variable" in answer(notebook, "%kernel", "status")
    assert "64Mi" in refusal(notebook, "%kernel memory 64Mi")
    assert "400Mi" in answer(notebook, "%kernel memory 400 MiB", "limit_set")
    assert (kube.pods(kernel), history(gateway, kernel)) == ([], [("suspend", "culled")])
    assert (notebook.run("x").text, limit_of(kernel)) == ("1", 400)


def test_a_command_takes_its_turn_among_the_cells(gateway):
    _, notebook = opened(gateway, "pass")
    cells = [notebook.execute(code) for code in ("name = input()", "%kernel sleep", "name", "%kernel", "late = 1")]
    prompt = notebook.wait_for("input_request")
    assert not notebook.cell(cells[1]).messages
    notebook.send("input_reply", {"value": "ada"}, "stdin", prompt["header"])
    results = [notebook.result(cell) for cell in cells]
    assert (results[2].text, "1 variable (" in results[3].text) == ("'ada'", True)
    replies = [each["parent_header"]["msg_id"] for each in notebook.messages if each["channel"] == "shell"]
    assert replies[-5:] == cells

    codes = "import time; time.sleep(1); 1 / 0", "%kernel sleep", "never = 1"
    cells = [notebook.execute(code, stop_on_error=True) for code in codes]
    assert [notebook.result(cell).reply["status"] for cell in cells] == ["error", "aborted", "aborted"]


def test_the_idle_timeout_holds_for_later_pods_and_gateways_within_its_bound(make_gateway, tmp_path):
    gateway = make_gateway(FileStore(tmp_path).env | {"EG_PROXIES_KEEP_KERNELS_ON_EXIT": "true"}, [MANAGER])
    kernel, notebook = opened(gateway)
    assert "max_cull_idle_timeout, 1 d" in refusal(notebook, "%kernel idle 25h")
    assert "max_cull_idle_timeout" in refusal(notebook, "%kernel idle never")
    assert "12 h" in answer(notebook, "%kernel idle 12 hours", "idle_timeout_set")
    gateway.stop()
    gateway.start()
    assert gateway.restart(kernel).status == 200
    assert 11 * 3600 < row(gateway, kernel)["time_left"] <= 12 * 3600
    gateway.notebook(kernel).run("%kernel idle 1s")
    await_state(gateway, kernel, "suspended")


def test_with_the_optional_role_the_limit_changes_in_place_even_under_a_running_cell(resizing):
    assert "patch across the cluster" in resizing.cli("doctor").stdout
    kernel, notebook = opened(resizing)
    pod = name_of(kube.pod(kernel))
    notebook.wait_for("stream", running := notebook.execute(UNTIL_TOLD))
    notebook.wait_for_notice("limit_set", command := notebook.execute("%kernel memory 500Mi"))
    assert (limit_of(kernel), notebook.cell(running).finished) == (500, False)
    node.touch(kube.pod(kernel), "/tmp/go")
    assert [notebook.result(cell).reply["status"] for cell in (running, command)] == ["ok", "ok"]

    cell = notebook.run(f"# Room\n%kernel memory 700Mi\n%kernel idle 2h\nprint(open({node.LIMIT_FILE!r}).read())")
    assert (cell.notices[-2:], cell.text.split()[-1]) == (["limit_set", "idle_timeout_set"], str(700 * MIB))
    assert notebook.run("big = b'x' * 400 * 2**20; next(rows)").text == "7"
    assert (name_of(kube.pod(kernel)), limit_of(kernel), row(resizing, kernel)["limit"]) == (pod, 700, 700 * MIB)
    assert (
        kube.pod(kernel)["spec"]["containers"][0]["resources"]["requests"]["memory"] == "656Mi" and "656Mi" in cell.text
    )
    assert "300Mi" in refusal(notebook, "%kernel memory 300Mi")
    notebook.run("del big")
    assert ("200Mi" in answer(notebook, "%kernel memory 200Mi", "limit_set"), limit_of(kernel)) == (True, 200)
    told = notebook.run(EAT_MEMORY).errors[0]["evalue"]
    assert "200Mi" in told and "%kernel memory 400Mi" in told and "8Gi" in told
    assert (notebook.run("1").text, limit_of(kernel)) == ("1", 200)


def test_without_it_the_variables_move_to_a_new_pod_once_the_running_cell_has_ended(gateway):
    assert "add the optional role" in gateway.cli("doctor").stdout
    kernel, notebook = opened(gateway)
    notebook.wait_for("stream", running := notebook.execute(UNTIL_TOLD))
    notebook.wait_for_notice("limit_waits", command := notebook.execute("%kernel memory 700Mi"))
    assert (limit_of(kernel), notebook.cell(running).finished) == (300, False)
    with never_two_pods(kernel):
        node.touch(kube.pod(kernel), "/tmp/go")
        moved = notebook.result(command)
    assert (moved.reply["status"], moved.notices[-1], "rows" in moved.text) == ("ok", "limit_set", True)
    cell = notebook.run("x")
    assert (cell.text, cell.stderr, limit_of(kernel), history(gateway, kernel)) == ("1", "", 700, [("end", "resized")])


def test_if_they_cannot_be_saved_the_limit_waits_for_the_next_restart(gateway):
    kernel, notebook = opened(gateway, "big = b'x' * 2**21", max_save_size="1Mi")
    assert "big" in refusal(notebook, "%kernel memory 700Mi", "limit_waits")
    assert (notebook.run("len(big)").text, limit_of(kernel)) == (str(2**21), 300)
    shown = answer(notebook, "%kernel", "status")
    assert "300Mi" in shown and "700Mi" in shown
    assert (gateway.restart(kernel).status, limit_of(kernel)) == (200, 700)


def test_where_no_node_has_room_the_kernel_keeps_its_variables_and_its_earlier_limit(resizing):
    user = {"KERNEL_USERNAME": uuid.uuid4().hex}  # or the pending pod would use up another test's max_memory_per_user
    kernel, notebook = opened(resizing, env=user, max_memory_limit="1Pi", wake_timeout=8)
    assert "Insufficient memory" in refusal(notebook, "%kernel memory 100Ti", "start_failed")
    assert (notebook.run("x").text, limit_of(kernel)) == ("1", 300)


def test_each_refusal_names_its_bound_and_changes_nothing(resizing, namespace):
    user = {"KERNEL_USERNAME": uuid.uuid4().hex, "KERNEL_NAMESPACE": namespace}
    quota(namespace, **{"limits.memory": "800Mi"})
    _, fixed = opened(resizing, env=user, client_may_choose=["namespace"])
    assert "client_may_choose" in refusal(fixed, "%kernel memory 400Mi")
    assert "client_may_choose" in refusal(fixed, "%kernel idle 2h")
    kernel, notebook = opened(resizing, env=user, max_memory_per_user="1Gi", help_message="Write to the desk.")
    assert "max_memory_per_user, 1Gi" in refusal(notebook, "%kernel memory 2Gi")
    assert "1Gi" in refusal(notebook, "%kernel memory 900Mi")
    told = refusal(notebook, "%kernel memory 600Mi")
    assert "exceeded quota" in told and told.endswith("Write to the desk.")
    assert "bytes" in refusal(notebook, "%kernel memory 4")
    assert (notebook.run("next(rows)").text, limit_of(kernel)) == ("7", 300)


def test_memory_growth_doubles_the_limit_up_to_the_ceiling(resizing):
    kernel, notebook = opened(resizing, memory_growth=True, max_memory_limit="1Gi")
    # It waits wherever it would pass the limit, so that a slow node cannot lose the race.
    cell = notebook.run(f"""import pathlib, psutil, time
hoard, file = [], pathlib.Path({node.LIMIT_FILE!r})
while (used := psutil.Process().memory_info().rss) < 800 * 2**20:
    hoard.append(b'x' * 2**22) if used < 0.85 * int(file.read_text()) else time.sleep(0.05)
time.sleep(1)""")
    until(lambda: limit_of(kernel) == 1024)
    told = cell.stderr + notebook.run("pass").stderr
    assert (notebook.notices.count("limit_set"), "600Mi" in told, "1Gi" in told) == (2, True, True)
    assert (notebook.run("next(rows)").text, history(resizing, kernel)) == ("7", [])


def test_memory_growth_without_the_role_warns_as_usual(gateway):
    _, notebook = opened(gateway, memory_growth=True, memory_warning=0.8)
    running = notebook.execute("import time; big = b'x' * 190 * 2**20; time.sleep(600)")
    assert "%kernel memory 600Mi" in notebook.wait_for("stream", running)["content"]["text"]


def test_another_language_is_answered_too_and_told_if_it_keeps_nothing(resizing):
    spec = resizing.spec("r", "r_managed", image_name=images.load("kernel-r"), save_variables=False)
    kernel = resizing.start_kernel(spec)
    notebook = resizing.notebook(kernel)
    notebook.run("x <- 1")
    assert "save_variables" in answer(notebook, "%kernel", "status")
    assert "%kernel sleep force" in refusal(notebook, "%kernel memory 1Gi")
    answer(notebook, "%kernel memory 3Gi", "limit_set")
    assert "%kernel sleep force" in refusal(notebook, "%kernel sleep", "kept_awake")
    assert (notebook.run("cat(x)").text, limit_of(kernel)) == ("1", 3072)
    answer(notebook, "%kernel sleep force", "state_lost")
    await_state(resizing, kernel, "suspended")
    assert notebook.run("cat(exists('x'))").text == "FALSE"
