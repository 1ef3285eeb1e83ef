"""One user, and another's kernel: on a gateway with users' tokens, and on one with nothing set."""

import json
import re
import subprocess
import uuid
from functools import partial
from pathlib import Path

import pytest
import websocket
from eglab import kube, manual
from eglab.gateway import MANAGER, NOTHING_SET
from eglab.kernelspecs import MANAGED
from eglab.paths import CLIENTS
from eglab.session_stores import FileStore
from eglab.signing import KEY, token_of
from eglab.together import side_by_side

ADMIN = "an-operators-own-token"
TOKENS = NOTHING_SET | {"EG_PROXIES_USER_SIGNING_KEY": f"{KEY}\n", "EG_PROXIES_ADMIN_TOKEN": ADMIN}
ENVIRONMENT = "import os; print(dict(os.environ))"
METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD")
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13", "Sec-WebSocket-Key": "a"}
REACHING = {
    "KERNEL_VOLUMES": "[{name: node, hostPath: {path: /}}]",
    "KERNEL_volumes": "[{name: home, persistentVolumeClaim: {claimName: home-ada}}]",
    "KERNEL_NAMESPACE": kube.GATEWAY_NAMESPACE,
    "KERNEL_SERVICE_ACCOUNT_NAME": "enterprise-gateway-sa",
    "KERNEL_IMAGE": "mine:1",
    "KERNEL_UID": "1001",
    "KERNEL_EXTRA_SPARK_OPTS": "--conf spark.kubernetes.namespace=default",
}


def session_of(client, path="a.ipynb"):
    return client.request(
        "POST", "/api/sessions", {"path": path, "type": "notebook", "kernel": {"name": "python_managed"}}
    )


def paths_of(pattern, kernel, session):
    """Every path that a route's pattern stands for, with these ids."""
    path = re.sub(r"\(\?P<kernel_id>.*?\)|\(\[\\w-\]\+\)", kernel, pattern.removesuffix("$"))
    path = re.sub(r"\(\?P<session_id>.*?\)", session, path)
    path = re.sub(r"\(\?P<kernel_name>.*?\)", "python_managed", path)
    path = re.sub(r"\((\?P<path>)?\.\*\)", "kernel.json", path)
    choice = re.search(r"\((?:\?P<\w+>)?([\w|]+)\)", path)
    return [path.replace(choice[0], word) for word in choice[1].split("|")] if choice else [path]


def test_no_route_gives_a_user_anything_of_anothers(make_gateway, tmp_path):
    env = TOKENS | FileStore(tmp_path).env | {"EG_AUTH_TOKEN": "shared", "PYTHONPATH": str(Path(__file__).parent)}
    options = ["--EnterpriseGatewayApp.kernel_manager_class=site_routes.SiteManager"]
    first, second = side_by_side(*[partial(make_gateway, env, options)] * 2)
    ada, bo, admin = (first.holding(token) for token in (token_of("ada"), token_of("bo"), ADMIN))
    session, own_session = (each.json for each in side_by_side(partial(session_of, ada), partial(session_of, bo)))
    kernel, own = session["kernel"]["id"], own_session["kernel"]["id"]
    assert kernel != own, "a path names a session only among one user's"
    assert session_of(ada).json["id"] == session["id"]
    with ada.notebook(kernel) as notebook:
        notebook.run("secret = 42")
        notebook.run("%kernel sleep")

    paths = [
        path for pattern in first.get("/table").json["patterns"] for path in paths_of(pattern, kernel, session["id"])
    ]
    assert {f"/api/kernels/{kernel}/channels", f"/api/eg-proxies/kernels/{kernel}/stop", "/forgetful"} < set(paths)
    public = {"/table", "/api/swagger.json", "/api/swagger.yaml", "/kernel.json"}
    unknown = str(uuid.uuid4())

    def absent(text):
        return text.replace(kernel, unknown).replace(session["id"], unknown)

    for gateway, path, method in ((g, p, m) for g in (first, second) for p in set(paths) - public for m in METHODS):
        more = UPGRADE if path.endswith("channels") else {}
        for token in ("", "shared", token_of("ada", "another key")):
            reply = gateway.request(method, path, headers={"Authorization": f"Bearer {token}", **more})
            if reply.status != 405 and (path, token) != ("/metrics", "shared"):
                assert reply.status == (403 if path == "/forgetful" else 401), (method, path, reply)
        as_bo = partial(gateway.request, method, headers={"Authorization": f"token {token_of('bo')}", **more})
        if path != absent(path):
            reply, other = as_bo(path), as_bo(absent(path))
            assert reply.status in (403, 404), (method, path, reply)
            assert (reply.status, absent(reply.text)) == (other.status, other.text), (method, path)
        elif method == "GET":
            reply = as_bo(path, params={"user": "ada"})
            assert not re.search(rf"{kernel[:8]}|\bada\b", reply.text + as_bo(path).text), path
    assert (admin.get("/forgetful").status, admin.get("/api/eg-proxies/usage").status) == (403, 200)
    assert bo.request("PATCH", f"/api/sessions/{own_session['id']}", {"kernel": {"id": kernel}}).status == 400
    for spec in ("stock_python", "python_managed"):
        assert second.holding(token_of("bo")).launch(spec, KERNEL_ID=kernel).status == 409
    assert kube.pods(kernel) == [], "nothing woke it"

    for gateway in (first, second):  # which has loaded neither kernel
        assert [each["id"] for each in gateway.holding(token_of("bo")).get("/api/kernels").json] == [own]
        [model] = gateway.holding(token_of("ada")).get("/api/kernels").json
        assert (model["id"], model["name"], model["execution_state"]) == (kernel, "python_managed", "idle")
    assert [each["id"] for each in ada.get("/api/sessions").json] == [session["id"]]
    assert (
        ada.request("PATCH", f"/api/sessions/{session['id']}", {"path": "b.ipynb"}).json["notebook"]["path"]
        == "b.ipynb"
    )
    assert {each["id"] for each in admin.get("/api/kernels").json} == {kernel, own}
    for route in ("kernels", "history"):
        assert {each["user"] for each in ada.get(f"/api/eg-proxies/{route}").json} == {"ada"}
    file = tmp_path / f"kernel_sessions/{kernel}.json"
    whole = file.read_text()
    file.write_text(whole[:100])
    assert second.holding(ADMIN).get(f"/api/kernels/{kernel}").status == 503
    assert file.read_text() == whole[:100]
    file.write_text(whole)
    assert second.holding(token_of("ada")).notebook(kernel).run("secret").text.endswith("42")
    assert bo.request("DELETE", f"/api/sessions/{own_session['id']}").status == 204
    assert admin.delete(kernel).status == 204


def test_the_name_comes_from_the_token_and_no_secret_goes_further(make_gateway, tmp_path):
    env = TOKENS | FileStore(tmp_path).env | {"AWS_SECRET_ACCESS_KEY": "the-buckets-key"}
    env["EG_INHERITED_ENVS"] = "PATH,EG_PROXIES_USER_SIGNING_KEY,EG_PROXIES_ADMIN_TOKEN"
    gateway = make_gateway(env, [MANAGER, "--log-level=DEBUG"])
    token = gateway.cli("token", "zoe").stdout.strip()
    zoe, claimed = gateway.holding(token), {"KERNEL_USERNAME": "ada", "KERNEL_username": "ada"}
    bodies = [{"name": "python_managed", "env": claimed}, {"name": "stock_python"}]
    bodies.append({"name": gateway.stock_spec("script", MANAGED), "env": claimed})
    replies = side_by_side(
        *(partial(gateway.request, "POST", "/api/kernels", body, params={"token": token}) for body in bodies)
    )
    kernels = [reply.json["id"] for reply in replies]
    assert zoe.restart(kernels[0]).status == 200
    websocket.create_connection(f"{gateway.channels_url(kernels[0])}?token={token}&session_id=1").close()
    assert [gateway.holding(token_of("ada")).model(kernel) for kernel in kernels] == [None] * 3

    seen = [zoe.notebook(kernel).run(ENVIRONMENT).text for kernel in kernels]
    assert all("'KERNEL_USERNAME': 'zoe'" in text for text in seen)
    seen += [json.dumps(kube.pod(kernel)) for kernel in kernels]
    seen += [file.read_text() for file in tmp_path.glob("kernel_sessions/*.json")]
    assert len(seen) == 9
    for arguments in (["check", "--json", gateway.kernels_dir / "python_managed"], ["doctor"]):
        seen.append(gateway.cli(*arguments).stdout)
    for secret in (KEY, ADMIN, token, "the-buckets-key"):
        assert [text for text in (*seen, gateway.log) if secret in text] == []


def test_with_nothing_set_no_start_reaches_the_node_the_gateway_or_another_user(make_gateway):
    gateway = make_gateway(NOTHING_SET | {"EG_UNAUTHORIZED_USERS": "nobody"}, start=False)  # the lab runs as root
    gateway.cli("install", "--prefix", gateway.home, "r_managed").check_returncode()  # which arranges for the guards
    gateway.start()
    spark = gateway.stock_spec("spark", base="spark_python_kubernetes")
    for spec in ("python_managed", "stock_python", spark):
        for variable, value in REACHING.items():
            reply = gateway.launch(spec, **{variable: value})
            assert (reply.status, reply.json["message"].split()[0]) == (403, variable), spec
    assert "shell metacharacter" in gateway.launch(spark, KERNEL_USERNAME="$(id)").json["message"]

    (gateway.kernels_dir / "python3").mkdir()
    (gateway.kernels_dir / "python3/kernel.json").write_text('{"argv": ["python"], "display_name": "Python 3"}')
    distributed = "enterprise_gateway.services.processproxies.distributed.DistributedProcessProxy"
    for spec in ("python3", "python", gateway.stock_spec("over_ssh", distributed)):
        reply = gateway.launch(spec)
        assert (reply.status, "under the gateway's own account" in reply.json["message"]) == (403, True), spec
    assert gateway.get("/api/kernelspecs").json["kernelspecs"].keys() == {
        "python_managed",
        "r_managed",
        "stock_python",
        spark,
    }

    by_name = {"KERNEL_NAMESPACE": "of-${KERNEL_USERNAME}"}
    for spec in (gateway.spec("homes", home_size="1Gi"), gateway.stock_spec("by_name", env=by_name)):
        reply = gateway.launch(spec)
        assert (reply.status, "EG_PROXIES_TRUST_CLIENTS" in reply.json["message"]) == (403, True), spec

    reply = session_of(gateway)
    assert reply.status == 201, reply
    kernel = reply.json["kernel"]["id"]
    assert gateway.notebook(kernel).run("6 * 7").text == "42"
    assert session_of(gateway).json["kernel"]["id"] != kernel
    for path in ("kernels", "sessions", "eg-proxies/kernels", "eg-proxies/history", "eg-proxies/usage"):
        assert gateway.get(f"/api/{path}").status == 403
    assert kernel[:8] not in gateway.get("/metrics").text


@pytest.mark.parametrize("key", [KEY, "another key"])
def test_with_class_name_alone_the_very_first_start_is_checked_too(make_gateway, key):
    gateway = make_gateway(TOKENS)
    reply = gateway.holding(token_of("bo", key)).launch(KERNEL_USERNAME="ada")
    assert reply.status == (201 if key == KEY else 401), reply
    listed = gateway.holding(ADMIN).get("/api/eg-proxies/kernels").json
    assert [each["user"] for each in listed] == (["bo"] if key == KEY else [])
    old_way = gateway.launch("stock_python", KERNEL_USER_SIGNATURE="0" * 64)
    assert (old_way.status, '"Give each user a token"' in old_way.json["message"]) == (401, True)
    assert "no request is guarded" in gateway.log


def test_with_class_name_alone_a_gateway_that_names_a_secret_serves_nobody(make_gateway):
    gateway = make_gateway(NOTHING_SET | {"EG_PROXIES_ACCESS_SECRET": "ours"})
    replies = [gateway.launch(), gateway.launch("stock_python"), gateway.get("/api/kernelspecs")]
    assert [each.status for each in replies] == [400, 503, 503], "the first is past the gate, and fails on its settings"
    assert all("Set kernel_manager_class" in each.json["message"] for each in replies), replies


def test_autogen_and_jupyter_kernel_client_run_unmodified(make_gateway):
    gateway = make_gateway(TOKENS, [MANAGER])
    env = {"GATEWAY_HOST": "127.0.0.1", "GATEWAY_PORT": str(gateway.port), "TOKEN": token_of("agent")}
    for program in manual.blocks("docs/jobs.md", "Other clients", "python"):
        done = subprocess.run(
            [CLIENTS / "bin/python", "-c", program], env=env, cwd=gateway.home, capture_output=True, text=True
        )
        assert "42" in done.stdout, done.stderr
    history = gateway.holding(ADMIN).get("/api/eg-proxies/history").json
    assert [each["user"] for each in history] == ["agent"] * 2
