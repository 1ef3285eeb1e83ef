# A gateway that runs code for a program, on Enterprise Gateway's stock chart: one kind of kernel, which starts at once
# and does not last. It takes the place of values.yaml. docs/code-service.md gives the commands.

kernelspecs:
  image: eg-proxies-kernelspecs:0.1.0
  imagePullPolicy: IfNotPresent

logLevel: INFO

# The chart's default, NodePort, would open the gateway's port on every node.
service:
  type: ClusterIP

kernel:
  allowedKernels: [code]
  defaultKernelName: code

deployment:
  # Every value must be a string.
  extraEnv:
    PYTHONPATH: /usr/local/share/jupyter/kernels/_lib
    JUPYTER_CONFIG_PATH: /usr/local/share/jupyter/kernels/_config

    EG_PROXIES_KERNELSPECS: |
      code:
        from: python_managed
        namespace: code-service
        warm_pool: 2

        memory_limit: 512Mi
        cpu_request: 100m
        cpu_limit: 1
        ephemeral_storage_limit: 256Mi

        cull_idle_timeout: 5m
        max_cull_idle_timeout: 5m
        max_age: 1h
        idle_action: shutdown
        # A kernel that dies while no client is connected has no pod, and is kept this long.
        suspend_timeout: 5m

        save_variables: false
        on_state_loss: fail

    EG_PROXIES_MANAGED_ONLY: "true"
    EG_PROXIES_CLIENT_MAY_CHOOSE: "[]"
    EG_PROXIES_MAX_GPUS: "0"
    EG_PROXIES_SERVICE_ACCOUNT_TOKEN: "false"
    EG_LIST_KERNELS: "False"
    EG_MAX_KERNELS: "50"
