from eg_proxies.kube.paths import path
from eg_proxies.launch.user_memory import UserKernel, kernels_of, no_room
from eg_proxies.manifests.names import user_slug
from eg_proxies.manifests.spark import TOTAL_MEMORY_ANNOTATION

from ..builders import GIB, MIB, raw_pod, terminated


def kernel(name, gibibytes, stopping=False):
    return UserKernel("team", f"{name}-rest-of-the-id", "python", gibibytes * GIB, 3600, stopping)


def test_a_refusal_names_the_fewest_kernels_that_make_room():
    others = [kernel("aaaaaaaa", 1), kernel("bbbbbbbb", 4), kernel("cccccccc", 2)]
    assert "Shut down python (bbbbbbbb) from" in no_room(8 * GIB, 2 * GIB, others)
    assert "Shut down python (bbbbbbbb) and python (cccccccc) from" in no_room(8 * GIB, 6 * GIB, others)
    assert "python (aaaaaaaa) with 1Gi, running since 01:00 UTC" in no_room(8 * GIB, 2 * GIB, others)


def test_a_kernel_that_is_stopping_already_cannot_be_shut_down():
    refusal = no_room(4 * GIB, 2 * GIB, [kernel("aaaaaaaa", 4, stopping=True)])
    assert "Wait for your last kernel to stop" in refusal
    assert "Shut down" not in refusal


async def test_which_pods_count(api):
    def put(name, kernel_id, labels=(), annotations=(), **options):
        pod = raw_pod(name=name, kernel_id=kernel_id, **options)
        pod["metadata"]["labels"] |= dict(labels)
        pod["metadata"]["annotations"] = dict(annotations)
        api.put(path("pods", "team", name), pod)

    mine = {"eg-proxies/user": user_slug("jo"), "eg-proxies/installation": "here"}
    put("running", "running", mine)
    put("dead", "dead", mine, state=terminated(1), phase="Failed")
    put("elsewhere", "elsewhere", mine | {"eg-proxies/installation": "there"})
    put("another-users", "another-users", mine | {"eg-proxies/user": user_slug("bo")})
    put("driver", "spark", mine)
    put("executor", "spark", component="worker")
    put("early-driver", "early", mine, {TOTAL_MEMORY_ANNOTATION: str(GIB)})
    found = {each.kernel_id: each.memory for each in await kernels_of(api, "jo", "here", "team")}
    assert found == {"running": 300 * MIB, "spark": 600 * MIB, "early": GIB}
