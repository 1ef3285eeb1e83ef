# Images from a registry that wants a password. It adds to values.yaml.
# docs/private-registry.md gives the commands, which create the Secret `registry` and fill in KERNEL_IMAGE.

global:
  # The chart gives this Secret to the gateway's own pod, which pulls the kernelspec image.
  imagePullSecrets: [registry]

deployment:
  # Every value must be a string.
  extraEnv:
    # eg-proxies gives this Secret to the kernels' pods.
    EG_PROXIES_IMAGE_PULL_SECRETS: registry
    EG_PROXIES_KERNELSPECS: |
      python_managed:
        image_name: KERNEL_IMAGE
