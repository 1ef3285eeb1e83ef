"""docs/private-registry.md and its values, against a registry that wants a password."""

import json

from eglab import kube

PAGE = "docs/private-registry.md"


def test_both_images_are_pulled_with_the_password_and_a_new_password_needs_no_rollout(image, registry, site):
    def store_password():
        site.run(
            "Store the password", PAGE, REGISTRY=registry.host, REGISTRY_USER="lab", REGISTRY_PASSWORD=registry.password
        )

    registry.password = "the first, with $igns"
    private_gateway, kernel_images = registry.copy(image), {"first": registry.image(0), "second": registry.image(0)}
    site.add_volume()
    store_password()
    site.follow("Set it up", PAGE, IMAGE=private_gateway)
    flavours = {name: {"from": "python_managed", "image_name": each} for name, each in kernel_images.items()}
    extra_env = {"EG_PROXIES_KERNELSPECS": json.dumps(flavours)}
    site.change({"deployment": {"extraEnv": extra_env}, "kernel": {"allowedKernels": list(flavours)}})
    [gateway] = site.pods()
    assert gateway["spec"]["containers"][0]["image"] == private_gateway

    kernel = site.start_kernel("first")
    assert site.notebook(kernel).run("6 * 7").text == "42"
    assert kube.pod(kernel)["metadata"]["namespace"] != site.namespace
    listed = site.follow("Check it", PAGE).splitlines()
    assert ["Running", kernel_images["first"], "registry"] in map(str.split, listed)

    # The node does not hold this image yet, so it has to log in again.
    registry.password = "second"
    assert "authoriz" in site.launch("second").json["message"].lower()
    store_password()
    assert site.notebook(site.start_kernel("second")).run("6 * 7").text == "42"
    assert site.pods()[0]["metadata"]["uid"] == gateway["metadata"]["uid"]
