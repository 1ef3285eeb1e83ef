import pytest

from eg_proxies.kube.api import ApiError
from eg_proxies.kube.namespaces import StillTerminating, ensure_namespace, grant_role, remove_namespace
from eg_proxies.kube.objects import create_once, remove_application, remove_companions
from eg_proxies.kube.paths import path
from eg_proxies.kube.retries import persistently
from eg_proxies.manifests.isolation import kernel_namespace
from eg_proxies.manifests.ownership import GatewayIdentity
from eg_proxies.model.errors import Refusal

from ..builders import WHEN, raw_pod

pytestmark = pytest.mark.looptime

STAMP = GatewayIdentity("instance", "gateway:8888", "", False).owner_metadata("site", "k1", "jo", "python")
NAMESPACE = path("namespaces", name="team")
QUOTA = ApiError(403, 'pods "jo-1" is forbidden: exceeded quota: one')


def put(api, resource, name, **metadata):
    api.put(path(resource, "team", name), {"metadata": {"name": name, **metadata}})


async def ensure(api):
    await ensure_namespace(api, kernel_namespace(STAMP.on({"name": "team"}), has_token=False))
    await grant_role(api, "team", "default", "kernel-controller")


async def test_a_lost_reply_makes_one_pod_even_if_that_pod_fills_the_quota(api):
    api.lost_replies = 1
    api.refuse = lambda method, where: QUOTA if method == "POST" and api.objects else None
    made = await persistently()(create_once, api, "team", raw_pod())
    assert list(api.objects.values()) == [made]


@pytest.mark.parametrize(("error", "passing"), [(QUOTA, False), (ApiError(409, "a quota's write conflict"), True)])
async def test_a_create_that_made_nothing_raises(api, error, passing):
    api.refuse = lambda method, where: error if method == "POST" else None
    with pytest.raises(ApiError, match="quota") as caught:
        await create_once(api, "team", raw_pod())
    assert caught.value.retryable is passing


async def test_a_namespace_and_its_role_binding_are_made_once(api):
    api.lost_replies = 1
    await persistently()(ensure, api)
    await ensure(api)
    namespace, binding = api.objects.values()
    assert namespace["metadata"]["labels"] == STAMP.labels
    assert binding["roleRef"]["name"] == "kernel-controller"
    assert binding["subjects"] == [{"kind": "ServiceAccount", "name": "default", "namespace": "team"}]


@pytest.mark.parametrize("labels", [{}, {"kernel_id": "k2"}])
async def test_someone_elses_namespace_is_neither_used_nor_deleted(api, labels):
    put(api, "namespaces", "team", labels=labels)
    with pytest.raises(Refusal, match="not this kernel's"):
        await ensure(api)
    await remove_namespace(api, "team", "k1", with_claims=True)
    assert list(api.objects) == [NAMESPACE]


async def test_a_terminating_namespace_is_waited_for(api):
    put(api, "namespaces", "team", labels=STAMP.labels, deletionTimestamp=WHEN)
    with pytest.raises(StillTerminating) as caught:
        await ensure(api)
    assert caught.value.retryable


async def test_a_namespace_is_kept_for_a_claim_or_for_another_kernel(api):
    await ensure(api)
    put(api, "persistentvolumeclaims", "data")
    api.put_pod()
    api.put_pod(name="guest", kernel_id="k2")
    assert "claim data" in await remove_namespace(api, "team", "k1", with_claims=False)
    assert "guest" in await remove_namespace(api, "team", "k1", with_claims=True)
    assert NAMESPACE in api.objects
    api.remove_pod("guest")
    assert await remove_namespace(api, "team", "k1", with_claims=True) is None
    assert NAMESPACE not in api.objects


async def test_only_the_companions_that_we_made_are_removed(api):
    for resource in ("secrets", "configmaps", "services", "persistentvolumeclaims"):
        put(api, resource, "ours", labels=STAMP.labels)
    put(api, "secrets", "a-scripts", labels={"kernel_id": "k1"})
    put(api, "secrets", "a-neighbours", labels=STAMP.labels | {"kernel_id": "k2"})
    await remove_companions(api, "team", "k1")
    kept = [where.split("/", 5)[5] for where in api.objects]
    assert kept == ["persistentvolumeclaims/ours", "secrets/a-scripts", "secrets/a-neighbours"]


@pytest.mark.parametrize("refused", ["GET", "DELETE"])
@pytest.mark.parametrize(
    ("statuses", "raised"),
    [
        ({"secrets": 403}, "secrets"),
        ({"secrets": 403, "configmaps": 403}, "secrets"),
        ({"secrets": 403, "configmaps": 503}, "configmaps"),
    ],
)
async def test_a_refusal_for_one_kind_is_raised_after_the_others_are_removed(api, refused, statuses, raised):
    for resource in ("secrets", "configmaps", "services"):
        put(api, resource, "ours", labels=STAMP.labels)

    def refuse(method, where):
        resource = where.split("/")[5]
        return ApiError(statuses[resource], resource) if method == refused and resource in statuses else None

    api.refuse = refuse
    with pytest.raises(ApiError, match=raised):
        await remove_companions(api, "team", "k1")
    assert [where.split("/")[5] for where in api.objects] == list(statuses)


async def test_each_companion_is_asked_about_just_before_its_deletion(api):
    for name in ("first", "second"):
        put(api, "secrets", name, labels=STAMP.labels)
    await remove_companions(api, "team", "k1", wanted=lambda item: len(api.objects) == 2)
    assert list(api.objects) == [path("secrets", "team", "second")]


async def test_an_application_is_not_removed_while_a_finalizer_holds_it(api):
    put(api, "sparkapplications", "jo-1", finalizers=["example.com/hold"])
    with pytest.raises(ApiError, match="still being deleted"):
        await remove_application(api, "team", "jo-1")
    put(api, "sparkapplications", "jo-1")
    await remove_application(api, "team", "jo-1")
    assert api.objects == {}
