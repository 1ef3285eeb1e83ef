# Images from a registry that wants a password. It goes after values.yaml.
# docs/private-registry.md gives the commands, which create the Secret `registry`.

global:
  # The chart gives this Secret to the gateway's own pod.
  imagePullSecrets: [registry]

deployment:
  extraEnv:
    # eg-proxies gives this Secret to the kernels' pods.
    EG_PROXIES_IMAGE_PULL_SECRETS: registry
