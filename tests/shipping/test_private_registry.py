"""docs/private-registry.md and its values, against a registry that wants a password."""

from eglab import kube

PAGE = "docs/private-registry.md"


def test_both_images_are_pulled_with_the_password_and_a_new_password_needs_no_rollout(
    kernelspec_image, registry, release
):
    def store_password():
        login = {"REGISTRY": registry.host, "REGISTRY_USER": "lab", "REGISTRY_PASSWORD": registry.password}
        release.follow("Store the password", PAGE, **login)

    registry.password = "the first, with $igns"
    private_kernelspecs, private_kernel = registry.copy(kernelspec_image), registry.image(0)
    store_password()
    release.follow("Set it up", PAGE, IMAGE=private_kernelspecs, KERNEL_IMAGE=private_kernel)
    [gateway] = release.pods()
    assert gateway["spec"]["initContainers"][0]["image"] == private_kernelspecs

    kernel = release.start_kernel()
    assert release.notebook(kernel).run("6 * 7").text == "42"
    assert kube.pod(kernel)["metadata"]["namespace"] != release.namespace
    assert ["Running", private_kernel, "registry"] in map(str.split, release.follow("Check it", PAGE).splitlines())

    # The node does not hold this image yet, so it has to log in again.
    registry.password, newer = "second", registry.image(0)
    assert "authoriz" in release.launch(KERNEL_IMAGE=newer).json["message"].lower()
    store_password()
    assert release.notebook(release.start_kernel(KERNEL_IMAGE=newer)).run("6 * 7").text == "42"
    assert release.pods()[0]["metadata"]["uid"] == gateway["metadata"]["uid"]
