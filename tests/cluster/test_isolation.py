"""What a kernel's pod can reach through the Kubernetes API and the network, on our proxy and on the stock one."""

import uuid
from functools import partial

from eglab import images, kube
from eglab.gateway import MANAGER
from eglab.kernelspecs import MANAGED, STOCK
from eglab.reach import CONFINED, has_token, listening_ports, open_ports, tries_its_token
from eglab.together import side_by_side
from eglab.waiting import until

from eg_proxies.manifests.names import user_slug

# A kernelspec with this variable counts as Spark's. test_spark.py runs a real one.
AS_SPARK = {"SPARK_OPTS": ""}


def namespace_of(kernel):
    return kube.pod(kernel)["metadata"]["namespace"]


def test_plain_kernels_have_no_token_and_only_the_gateway_connects_to_them(make_gateway, namespace):
    gateway = make_gateway(options=[MANAGER])
    gateway.account.grant_optional_role()
    r = gateway.spec("r", "r_managed", image_name=images.load("kernel-r"))
    r_kernel, unprotected, *pythons = side_by_side(
        partial(gateway.start_kernel, r),
        partial(gateway.start_kernel, "stock_python", KERNEL_NAMESPACE=namespace),
        partial(gateway.start_kernel, "stock_python", KERNEL_POD_NAME=namespace),
        partial(gateway.start_kernel, gateway.stock_spec("script", MANAGED)),
        # It shares the gateway's namespace, from which the policies admit other pods.
        partial(gateway.start_kernel, KERNEL_NAMESPACE=kube.GATEWAY_NAMESPACE),
    )
    stock, script, neighbour = pythons
    assert [has_token(gateway.notebook(kernel)) for kernel in (unprotected, *pythons)] == [False] * 4
    assert not [kernel for kernel in (r_kernel, stock, script) if kube.items("rolebindings", namespace_of(kernel))]

    def reached(kernel, caller):
        pod = kube.pod(kernel)
        ports = listening_ports(pod)
        assert len(ports) >= 6
        return open_ports(gateway.notebook(caller), pod, ports)

    until(lambda: not any(map(reached, (r_kernel, r_kernel, stock), (script, neighbour, script))), what="the policies")
    assert reached(unprotected, script), "a namespace that a site provides gets no policy"
    assert gateway.notebook(r_kernel).run("cat(6 * 7)").text == "42"
    assert gateway.interrupt(r_kernel).status == 204

    # The stock kernel was named after another's namespace, and neither uses nor deletes that.
    own = namespace_of(stock)
    assert own == f"{namespace}-{stock}"
    assert gateway.restart(stock).status == 200
    until(lambda: [pod["metadata"]["namespace"] for pod in kube.pods(stock)] == [own])
    assert gateway.delete(stock).status == 204
    assert "deletionTimestamp" in (kube.get("namespaces", own) or {"metadata": ["deletionTimestamp"]})["metadata"]
    assert "deletionTimestamp" not in kube.get("namespaces", namespace)["metadata"]


def test_sparks_token_is_confined_even_with_the_role_that_is_the_default_outside_the_chart(make_gateway, namespace):
    gateway = make_gateway({"EG_KERNEL_CLUSTER_ROLE": "cluster-admin"}, [MANAGER])
    admin = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding"}
    admin |= {"metadata": {"name": namespace}, "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"}}
    owner = {"apiVersion": "v1", "kind": "Namespace", "name": namespace}
    admin["metadata"]["ownerReferences"] = [owner | {"uid": kube.get("namespaces", namespace)["metadata"]["uid"]}]
    kube.create(admin | {"subjects": [{"kind": "User", "name": gateway.account.user}]})
    gateway.account.grant_optional_role()  # which waits until the API server knows the bindings
    specs = [gateway.stock_spec(name, proxy, env=AS_SPARK) for name, proxy in (("ours", MANAGED), ("stock", STOCK))]
    for kernel in side_by_side(*(partial(gateway.start_kernel, spec) for spec in specs)):
        assert tries_its_token(gateway.notebook(kernel), namespace) == CONFINED
    for spec in specs:
        reply = gateway.launch(spec, KERNEL_NAMESPACE=namespace)
        assert (reply.status, "which others may share" in reply.json["message"]) == (403, True)


def test_a_users_namespace_allows_host_paths_until_spark_needs_it(make_gateway, namespace, tmp_path):
    gateway, user = make_gateway({"EG_PROXIES_NAMESPACE": "lab-{user}"}), {"KERNEL_USERNAME": uuid.uuid4().hex}
    own, spark = f"lab-{user_slug(user['KERNEL_USERNAME'])}", gateway.stock_spec("spark", MANAGED, env=AS_SPARK)
    data = gateway.spec("data", volumes=[{"name": "data", "hostPath": {"path": str(tmp_path)}}])
    try:
        assert namespace_of(gateway.start_kernel(data, **user)) == own
        assert f"kubectl label --overwrite namespace {own} " in gateway.launch(spark, **user).json["message"]
        assert not kube.items("rolebindings", own)
        gateway.account.grant_optional_role()
        assert tries_its_token(gateway.notebook(gateway.start_kernel(spark, **user)), namespace) == CONFINED
    finally:
        gateway.delete_kernels()
        kube.delete("namespaces", own)
