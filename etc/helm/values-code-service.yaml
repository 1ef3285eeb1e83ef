# A gateway that runs code for a program: one kind of kernel, which starts at once and does not last.
# It adds to the install. docs/code-service.md gives the commands.

kernel:
  allowedKernels: [code]
  defaultKernelName: code

deployment:
  # Every value must be a string.
  extraEnv:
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

    EG_PROXIES_CLIENT_MAY_CHOOSE: "[]"
    EG_MAX_KERNELS: "50"
