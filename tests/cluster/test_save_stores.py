"""Where saves lie: a folder or S3, shared by replicas or not, and what happens when the store fails."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from eglab import kube, node
from eglab.gateway import MANAGER
from eglab.gateway_pods import gateway_pod
from eglab.s3 import s3_server
from eglab.scenes import await_state, name_of, row, saves, sleep
from eglab.session_stores import FileStore
from eglab.together import side_by_side
from eglab.waiting import until

from eg_proxies.saves.store import STORE_FAILED

DATA = "import os, zlib; data = os.urandom(30 * 2**20); check = zlib.crc32(data)"
IS_WHOLE = "zlib.crc32(data) == check"
# The trial passes. The save itself stops after its first bytes, until a file exists.
STOPS_HALFWAY = """import os, time, traceback
class Halts:
    def __reduce__(self):
        is_written = any(frame.name == '_write_part' for frame in traceback.extract_stack())
        while is_written and not os.path.exists('/tmp/go'): time.sleep(0.01)
        return int, (1,)
data = [b'x' * 2**23, Halts()]"""


@pytest.fixture
def s3():
    with s3_server() as server:
        yield server


def opened(gateway, code, spec="python_managed"):
    kernel = gateway.start_kernel(spec)
    notebook = gateway.notebook(kernel)
    assert not notebook.run(code).errors
    return kernel, notebook


def refusal(notebook):
    """Why `%kernel sleep` keeps the pod."""
    cell = notebook.run("%kernel sleep")
    assert (cell.reply["status"], cell.notices[-1]) == ("error", "kept_awake")
    return cell.reply["evalue"]


def loss(notebook):
    """Why a wake has brought nothing back. Its cell must not run."""
    cell = notebook.run("check = 1")
    assert (cell.reply["status"], cell.notices[-1]) == ("error", "state_lost")
    assert notebook.run("'check' in dir()").text == "False"
    return cell.reply["evalue"]


@contextmanager
def small_disk(folder, size):
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_s3_holds_a_save_that_another_replica_restores_and_a_frozen_one_costs_nothing(s3, make_gateway, tmp_path):
    sessions = FileStore(tmp_path)
    env = s3.env | sessions.env | {"EG_PROXIES_SAVE_TIMEOUT": "10"}
    first, second = (make_gateway(env, ["--debug"]) for _ in range(2))
    assert "s3://saves/gateway can be listed" in first.cli("doctor").stdout
    kernel, notebook = opened(first, DATA)
    pod, session = kube.pod(kernel), lambda: sessions.session(kernel)["process_info"]["eg_proxies"]
    secret = until(lambda: session()["rescue_secret"])
    assert "2 variables" in sleep(first, kernel, notebook)
    key = session()["save"]["key"]
    shown = [
        pod,
        row(first, kernel),
        first.get(f"/api/kernels/{kernel}").json,
        first.get("/api/eg-proxies/history").json,
    ]
    [name] = s3.names()
    assert name.startswith("gateway/") and not list(tmp_path.rglob("*.save"))
    stored = bytes(s3.bucket.get(name).bytes())
    assert kernel.encode() not in stored and DATA.encode() not in stored
    until(lambda: not session()["lock"], what="the end of its turn")
    first.kill()

    notebook = second.notebook(kernel)
    cell = notebook.run(IS_WHOLE)
    assert (cell.text, "31.5 MB" in cell.stderr) == ("True", True)
    until(lambda: not s3.names(), what="the restored save to be deleted")
    seen = f"{shown} {kube.pod(kernel)} {first.log} {second.log}"
    assert "[D " in second.log and secret not in seen and key not in seen

    sleep(second, kernel, notebook)
    [name] = s3.names()
    s3.bucket.put(name, stored)  # the older save of this kernel
    loss(notebook)

    notebook.run(DATA)
    with s3.frozen():
        refusal(notebook)
    assert notebook.run(IS_WHOLE).text == "True"


def test_s3_that_refuses_the_key_is_named_by_doctor_in_the_log_and_to_the_user(s3, make_gateway):
    gateway = make_gateway(s3.env | {"AWS_SECRET_ACCESS_KEY": "wrong", "EG_PROXIES_HELP_MESSAGE": "Write to the desk."})
    done = gateway.cli("doctor")
    assert (done.returncode, "cannot be listed" in done.stdout) == (1, True)
    told = refusal(opened(gateway, "x = 1")[1])
    assert STORE_FAILED in told and told.endswith("Write to the desk.")
    assert "SignatureDoesNotMatch" in gateway.log and "127.0.0.1" not in told


def test_the_store_limit_is_shared_and_the_disk_is_never_filled(make_gateway, tmp_path):
    with small_disk(tmp_path, "100m"):
        gateway = make_gateway({"EG_PROXIES_SAVE_LOCATION": str(tmp_path), "EG_PROXIES_SAVE_STORE_LIMIT": "50Mi"})
        (first, its_notebook), (second, notebook) = side_by_side(*[lambda: opened(gateway, DATA)] * 2)
        sleep(gateway, first, its_notebook)
        assert "data" in refusal(notebook)
        assert its_notebook.run(IS_WHOLE).text == "True"
        until(lambda: not list(tmp_path.rglob("*.save")))
        sleep(gateway, second, notebook)
        assert notebook.run(IS_WHOLE).text == "True"
        until(lambda: not list(tmp_path.rglob("*.save")))

        (tmp_path / "theirs").write_bytes(bytes(70 * 2**20))
        assert "data" in refusal(notebook)
        (tmp_path / "more").write_bytes(bytes(25 * 2**20))
        notebook.run("del data")
        refusal(notebook)
        assert shutil.disk_usage(tmp_path).free > 4 * 2**20


def test_an_idle_kernel_keeps_its_pod_and_says_why_until_its_store_has_recovered(make_gateway, tmp_path):
    gauge = 'eg_proxies_kernels_kept_awake{reason="store"}'
    with small_disk(tmp_path, "100m"):
        gateway = make_gateway({"EG_PROXIES_SAVE_LOCATION": str(tmp_path)})
        kernel, notebook = opened(gateway, "x = 42")
        pod = name_of(kube.pod(kernel))
        subprocess.run(["mount", "-o", "remount,ro", tmp_path], check=True)
        notebook.wait_for_notice("kept_awake", notebook.execute("%kernel idle 1s"))
        assert (gateway.metrics()[gauge], name_of(kube.pod(kernel))) == (1, pod)
        [shown] = json.loads(gateway.cli("kernels", "--json", "--url", gateway.url).stdout)
        assert (shown["kept_by"], "store" in shown["reason"]) == ("unsaved variables", True)
        assert shown["reason"] in gateway.cli("kernels", "--url", gateway.url).stdout

        subprocess.run(["mount", "-o", "remount,rw", tmp_path], check=True)
        await_state(gateway, kernel, "suspended")
        assert (gateway.metrics()[gauge], kube.pods(kernel), notebook.run("x").text) == (0, [], "42")


def test_kernels_that_go_idle_together_are_all_saved_in_the_room_that_they_really_need(make_gateway):
    """Some must queue, and each would fill the store if `rows` counted once for each name."""
    code = "rows = bytearray(8 * 2**20); globals().update({f'view{n}': [rows] for n in range(20)})"
    gateway = make_gateway({"EG_PROXIES_SAVE_STORE_LIMIT": "64Mi", "EG_PROXIES_MAX_CONCURRENT_SAVES": "3"})
    kernels = side_by_side(*[lambda: opened(gateway, code)] * 5)
    for _, notebook in kernels:
        notebook.execute("%kernel idle 1s")
    for kernel, notebook in kernels:
        await_state(gateway, kernel, "suspended")
        assert "kept_awake" not in notebook.notices
    assert [file.stat().st_size // 2**20 for file in saves(gateway)] == [8] * 5
    assert kernels[-1][1].run("view19[0] is rows").text == "True"


def test_a_save_that_is_gone_or_changed_gives_an_empty_kernel_and_says_why(gateway):
    kernel, notebook = opened(gateway, DATA)
    for damage, words in (
        (lambda file: file.write_bytes(file.read_bytes()[:-9000] + bytes(9000)), "cut short or changed"),
        (lambda file: file.unlink(), "no longer in its store"),
    ):
        until(lambda: not saves(gateway))
        sleep(gateway, kernel, notebook)
        damage(*saves(gateway))
        assert words in loss(notebook)
        notebook.run(DATA)


def test_a_gateway_killed_while_saving_leaves_a_whole_kernel_and_its_part_is_swept(make_gateway, tmp_path):
    env = FileStore(tmp_path).env | {"EG_PROXIES_ORPHAN_GRACE": "2", "EG_PROXIES_INSTALLATION": tmp_path.name}
    gateway = make_gateway(env, [MANAGER])
    sleeper, its_notebook = opened(gateway, "kept = 1")
    sleep(gateway, sleeper, its_notebook)
    kernel, notebook = opened(gateway, STOPS_HALFWAY)
    notebook.execute("%kernel sleep")
    [part] = until(lambda: [file for file in tmp_path.rglob("*.part") if file.stat().st_size > 2**20])
    foreign = [part.with_name("notes.txt"), part.with_name(f"{'0' * 32}.save")]
    for file in foreign:
        file.write_text("not ours")
    gateway.kill()

    gateway.start()
    cell = gateway.notebook(kernel).run("len(data[0])")
    assert (cell.text, cell.stderr) == (str(2**23), "")
    until(lambda: not part.exists(), what="the sweep")
    assert all(file.exists() for file in foreign)
    assert gateway.notebook(sleeper).run("kept").text == "1"


def test_without_persistence_a_killed_gateways_saves_are_swept_and_a_living_ones_are_not(make_gateway, tmp_path):
    env = {"EG_PROXIES_SAVE_LOCATION": str(tmp_path), "EG_PROXIES_ORPHAN_GRACE": "2"}
    env["EG_PROXIES_INSTALLATION"] = tmp_path.name
    living = make_gateway(env, [MANAGER])
    kernel, notebook = opened(living, "kept = 1")
    sleep(living, kernel, notebook)
    with gateway_pod() as pod:
        killed = make_gateway(env | {"HOSTNAME": pod})
        sleep(killed, *opened(killed, "x = 1"))
        assert len(list(tmp_path.rglob("*.save"))) == 2
        killed.kill()
    until(lambda: len(list(tmp_path.rglob("*.save"))) == 1, what="the sweep")
    assert notebook.run("kept").text == "1"


def test_a_cell_sent_to_one_replica_while_another_saves_runs_once_with_the_variables(make_gateway, tmp_path):
    first, second = (make_gateway(FileStore(tmp_path).env) for _ in range(2))
    kernel, notebook = opened(first, f"{STOPS_HALFWAY}\nlog = []")
    other, pod = second.notebook(kernel), kube.pod(kernel)
    other.run("pass")
    notebook.execute("%kernel sleep")
    until(lambda: list(tmp_path.rglob("*.part")))
    cell = other.execute("log.append(1); log")
    node.touch(pod, "/tmp/go")
    assert (other.result(cell).text, name_of(kube.pod(kernel)) != name_of(pod)) == ("[1]", True)
    await_state(first, kernel, "running")
