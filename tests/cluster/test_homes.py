"""Homes, on claims that are really bound and mounted."""

import json
import zipfile
from functools import partial

from eglab import kube
from eglab.gateway import MANAGER
from eglab.gateway_pods import gateway_pod
from eglab.kernelspecs import MANAGED
from eglab.scenes import await_nothing_left, await_state, name_of
from eglab.second_node import NAME, SELECTOR, TOLERATION
from eglab.session_stores import FileStore
from eglab.together import side_by_side
from eglab.waiting import until

from eg_proxies.manifests.homes import Home
from eg_proxies.manifests.names import user_slug

FILES = "import os; print(*sorted(name for name in os.listdir() if name.endswith('.txt')))"
KEPT = "Files in your home folder, /home/jovyan, are kept."


def write(gateway, kernel, name):
    assert not gateway.notebook(kernel).run(f"open({name + '.txt'!r}, 'w').close()").errors


def files(gateway, kernel):
    return gateway.notebook(kernel).run(FILES).text


def is_standing(item):
    return bool(item) and "deletionTimestamp" not in item["metadata"]


def assert_home_stands(storage, claim):
    [now] = storage.claims()
    assert (now["metadata"]["uid"], now["status"]["phase"]) == (claim["metadata"]["uid"], "Bound")
    assert is_standing(now)
    assert is_standing(kube.get("namespaces", claim["metadata"]["namespace"]))


def test_names_that_look_alike_get_homes_of_their_own(gateway, storage):
    users = ["Ada.B", "ada-b", "李明"]
    spec = gateway.spec("homes", **storage.settings | {"namespace": None})
    kernels = side_by_side(*(partial(gateway.start_kernel, spec, KERNEL_USERNAME=user) for user in users))
    for user, kernel in zip(users, kernels, strict=True):
        write(gateway, kernel, user)
    assert [files(gateway, kernel) for kernel in kernels] == [f"{user}.txt" for user in users]
    claims = {claim["metadata"]["annotations"]["eg-proxies/user"]: claim for claim in storage.claims()}
    for user in users:
        assert claims[user]["metadata"]["namespace"] == f"jupyter-{user_slug(user)}"
        assert (storage.folder(claims[user]) / f"{user}.txt").exists()


def test_a_new_user_starts_three_kernels_at_once_through_two_replicas(make_gateway, storage, tmp_path):
    replicas = side_by_side(*[partial(make_gateway, FileStore(tmp_path).env)] * 2)
    for replica in replicas:
        replica.spec("python_managed", **storage.settings)
    gateways = [*replicas, replicas[0]]
    kernels = side_by_side(*(gateway.start_kernel for gateway in gateways))
    [claim] = storage.claims()
    assert {kube.pod(kernel)["metadata"]["namespace"] for kernel in kernels} == {claim["metadata"]["namespace"]}
    write(gateways[0], kernels[0], "shared")
    assert list(map(files, gateways, kernels)) == ["shared.txt"] * 3


def test_a_home_outlasts_a_failed_start_a_death_a_sleep_a_cull_and_a_delete(gateway, storage):
    broken = gateway.spec("cobol", env={"KERNEL_LANGUAGE": "cobol"}, **storage.settings)
    assert "exited" in gateway.launch(broken).json["message"]
    [claim] = storage.claims()
    assert_home_stands(storage, claim)

    spec = gateway.spec("homes", **storage.settings)
    kernel = gateway.start_kernel(spec)
    notebook = gateway.notebook(kernel)
    assert notebook.run("import os; print(os.getcwd(), os.environ['HOME'])").text == "/home/jovyan /home/jovyan"
    write(gateway, kernel, "thesis")
    assert KEPT in "\n".join(notebook.run("os._exit(1)").errors[0]["traceback"])
    assert files(gateway, kernel) == "thesis.txt"
    assert gateway.delete(kernel).status == 204

    stopping = gateway.spec("stopping", idle_action="shutdown", **storage.settings)
    culled, asleep = (gateway.start_kernel(each, KERNEL_CULL_IDLE_TIMEOUT="3") for each in (stopping, spec))
    await_nothing_left(culled)
    await_state(gateway, asleep, "suspended")
    woken = gateway.notebook(asleep).run(FILES)
    assert (woken.text.splitlines()[0], "lost" in woken.stderr) == ("thesis.txt", False)
    assert gateway.delete(asleep).status == 204
    assert_home_stands(storage, claim)


def test_a_home_outlasts_a_killed_gateway_and_its_sweep(make_gateway, storage, namespace):
    site = {"EG_NAMESPACE": namespace, "EG_PROXIES_ORPHAN_GRACE": "1"}
    with gateway_pod() as pod:
        doomed = make_gateway(site | {"HOSTNAME": pod})
        kernel, plain = doomed.start_kernel(doomed.spec("homes", **storage.settings)), doomed.start_kernel()
        write(doomed, kernel, "thesis")
        doomed.kill()
    [claim] = storage.claims()
    sweeper = make_gateway(site, [MANAGER])
    await_nothing_left(kernel)
    await_nothing_left(plain)  # so the sweep has done its namespaces too
    assert sweeper.stop() == 0
    assert_home_stands(storage, claim)
    assert (storage.folder(claim) / "thesis.txt").exists()


def test_a_home_that_its_driver_leaves_to_root_is_named_under_the_first_cell(gateway, storage):
    """With no fsGroup, the volume stays as it does with a driver that ignores that."""
    ignored = {"spec": {"securityContext": {"fsGroup": None}}}
    cell = gateway.notebook(gateway.start_kernel(gateway.spec("root", pod_overrides=ignored, **storage.settings))).run(
        "1"
    )
    assert (cell.text, cell.notices, "user 0 and group 0" in cell.stderr) == ("1", ["home_unwritable"], True)
    usual = gateway.start_kernel(gateway.spec("homes", **storage.settings), KERNEL_USERNAME="bo")
    assert gateway.notebook(usual).run("1").notices == []


def test_a_fixed_namespace_is_made_for_all_users_and_outlasts_their_kernels(gateway, storage):
    spec = gateway.spec("together", namespace=storage.name)
    kernels = side_by_side(*(partial(gateway.start_kernel, spec, KERNEL_USERNAME=user) for user in ("ada", "bo")))
    assert [kube.pod(kernel)["metadata"]["namespace"] for kernel in kernels] == [storage.name] * 2
    assert [gateway.delete(kernel).status for kernel in kernels] == [204] * 2
    assert is_standing(kube.get("namespaces", storage.name))


def test_a_start_that_names_no_user_is_refused(gateway, storage):
    spec = gateway.spec("homes", **storage.settings)
    for body in ({}, {"env": {}}, {"env": {"KERNEL_USERNAME": " "}}):
        reply = gateway.request("POST", "/api/kernels", {"name": spec, **body})
        assert (reply.status, "KERNEL_USERNAME is missing" in reply.json["message"]) == (400, True)
    assert not [each for each in kube.items("namespaces") if name_of(each).startswith(storage.name)]


def test_another_size_or_class_leaves_existing_homes_as_they_are_and_doctor_says_so(make_gateway, storage):
    gateway = make_gateway()

    def homes():
        done = gateway.cli("doctor", "--json")
        return [(each["status"], each["detail"]) for each in json.loads(done.stdout) if each["subject"] == "homes"]

    gateway.spec("python_managed", **storage.settings)
    assert homes() == [("ok", "there are 0")]
    assert not [each for each in kube.items("namespaces") if name_of(each).startswith(storage.name)]
    kernel = gateway.start_kernel()
    write(gateway, kernel, "thesis")
    other = {"home_size": "500Mi", "home_storage_class": "other", "home_access_mode": "ReadWriteMany"}
    assert (
        files(gateway, gateway.start_kernel(gateway.spec("python_managed", **storage.settings | other))) == "thesis.txt"
    )
    gateway.spec("python_managed", **storage.settings | {"home_size": "500Mi"})
    [claim] = storage.claims()
    assert claim["spec"]["resources"]["requests"]["storage"] == "1Gi"
    _, (status, detail) = homes()
    assert status == "warning"
    assert "1 of them has 1Gi, and home_size is 500Mi. Existing homes stay as they are" in detail


def test_a_missing_storage_class_is_named_and_once_mended_locks_nobody_out(gateway, storage):
    spec = gateway.spec("homes", **storage.settings | {"home_storage_class": "fsat"})
    reply = gateway.launch(spec, KERNEL_LAUNCH_TIMEOUT="1h")
    assert reply.status == 400
    assert reply.json["message"].startswith("Storage class fsat does not exist")
    assert files(gateway, gateway.start_kernel(gateway.spec(spec, **storage.settings))) == ""
    assert len(storage.claims()) == 1


def test_kernels_share_the_node_that_has_the_home_and_it_moves_with_them(gateway, storage, second_node):
    second_node.join()
    settings = storage.settings | {"tolerations": [TOLERATION]}
    prefer = {
        "weight": 100,
        "preference": {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node1"]}]},
    }
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [prefer]}}
    there = gateway.spec("there", node_selector=SELECTOR, **settings)
    rather_here = gateway.spec("rather_here", pod_overrides={"spec": {"affinity": affinity}}, **settings)

    def node_of(kernel):
        return kube.pod(kernel)["spec"]["nodeName"]

    first = gateway.start_kernel(there)
    write(gateway, first, "thesis")
    second, stranger = gateway.start_kernel(rather_here), gateway.start_kernel(rather_here, KERNEL_USERNAME="bo")
    assert (node_of(first), node_of(second), node_of(stranger)) == (NAME, NAME, "node1")
    assert files(gateway, second) == "thesis.txt"

    here = gateway.spec("here", **storage.settings)
    told = gateway.launch(here, KERNEL_LAUNCH_TIMEOUT="10").json["message"]
    assert f"there ({first[:8]})" in told and f"rather_here ({second[:8]})" in told and stranger[:8] not in told

    assert gateway.delete(first).status == 204
    assert gateway.restart(second).status == 200
    assert (node_of(second), files(gateway, second)) == ("node1", "thesis.txt")


def test_a_home_for_many_nodes_is_used_on_two_at_once(gateway, storage, second_node):
    second_node.join()
    settings = storage.settings | {"home_access_mode": "ReadWriteMany"}
    here = gateway.start_kernel(gateway.spec("here", **settings))
    there = gateway.start_kernel(gateway.spec("there", node_selector=SELECTOR, tolerations=[TOLERATION], **settings))
    write(gateway, here, "thesis")
    assert [kube.pod(kernel)["spec"]["nodeName"] for kernel in (here, there)] == ["node1", NAME]
    assert files(gateway, there) == "thesis.txt"


def test_pip_install_user_lasts_wherever_the_home_is(gateway, storage):
    kernel = gateway.start_kernel(gateway.spec("homes", home_path="/work", **storage.settings))
    [claim] = storage.claims()
    with zipfile.ZipFile(storage.folder(claim) / "greeting-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "WORD = 'hello'")
        wheel.writestr("greeting-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n")
        wheel.writestr("greeting-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.dist-info/RECORD", "")
    notebook = gateway.notebook(kernel)
    install = "import subprocess, sys; subprocess.check_call([sys.executable, '-m', 'pip', *'{}'.split()])"
    assert not notebook.run(install.format("install --user --no-index greeting-1-py3-none-any.whl")).errors
    assert gateway.restart(kernel).status == 200
    word, file = notebook.run("import greeting; print(greeting.WORD, greeting.__file__)").text.split()
    assert (word, file.startswith("/work/.local/")) == ("hello", True)


def test_a_launch_scripts_pod_gets_the_home(gateway, storage):
    kernel = gateway.start_kernel(gateway.stock_spec("script", MANAGED, **storage.settings))
    write(gateway, kernel, "thesis")
    assert gateway.restart(kernel).status == 200
    assert files(gateway, kernel) == "thesis.txt"

    template = gateway.kernels_dir / "script/scripts/kernel-pod.yaml.j2"
    template.write_text(template.read_text().replace("kernel_volume_mounts", "no_mounts"))
    assert "does not mount the user's home" in gateway.launch("script").json["message"]


def test_a_namespace_or_a_claim_of_another_user_is_not_used(gateway, storage):
    spec = gateway.spec("homes", **storage.settings)
    theirs = kube.pod(gateway.start_kernel(spec))["metadata"]["namespace"]
    for each in (spec, gateway.spec("no_home", namespace=storage.settings["namespace"])):
        reply = gateway.launch(each, KERNEL_USERNAME="bo", KERNEL_NAMESPACE=theirs)
        assert (reply.status, reply.json["message"]) == (403, f"Namespace {theirs} is another user's.")

    [claim] = storage.claims()
    renamed = {"metadata": {"annotations": {"eg-proxies/user": "bo"}}}
    kube.patch("persistentvolumeclaims", name_of(claim), theirs, renamed)
    assert gateway.launch(spec).json["message"] == f"Volume claim {name_of(claim)} is another user's."

    fleeting = kube.pod(gateway.start_kernel())["metadata"]["namespace"]
    assert "is deleted with it" in gateway.launch(spec, KERNEL_NAMESPACE=fleeting).json["message"]


def test_a_wake_on_another_home_than_before_does_not_say_that_files_are_kept(gateway, storage):
    spec = gateway.spec("homes", **storage.settings)
    kernels = [gateway.start_kernel(spec, KERNEL_CULL_IDLE_TIMEOUT="3") for _ in range(2)]
    for kernel in kernels:
        await_state(gateway, kernel, "suspended")
    [claim] = storage.claims()
    kube.delete("persistentvolumeclaims", name_of(claim), claim["metadata"]["namespace"])
    until(lambda: not storage.claims(), what="the claim to go")
    for kernel in kernels:  # the first makes the new claim, and the second finds it
        told = gateway.notebook(kernel).run(FILES).stderr
        assert ("is a new one" in told, KEPT in told) == (True, False)


def test_a_claim_that_is_being_restored_is_used_as_it_is(gateway, storage, namespace):
    manifest = Home("ada", 2**30, "old-class", "ReadWriteOnce", "").claim()
    manifest["metadata"]["namespace"] = namespace
    manifest["spec"]["storageClassName"] = storage.name
    restored = kube.create(manifest)
    gateway.start_kernel(gateway.spec("homes", **storage.settings | {"namespace": namespace}))
    assert_home_stands(storage, restored)


def test_rights_in_one_namespace_are_enough_for_homes(make_gateway, storage, namespace):
    gateway = make_gateway(only_in=namespace)
    gateway.spec("python_managed", max_memory_per_user="2Gi", **storage.settings | {"namespace": None})
    kernel = gateway.start_kernel()
    assert [claim["metadata"]["namespace"] for claim in storage.claims()] == [namespace]
    assert gateway.launch().status == 403
    assert gateway.delete(kernel).status == 204
