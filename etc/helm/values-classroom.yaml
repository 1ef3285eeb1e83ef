# A class: three sizes of kernel that students cannot change, and a home for each student.
# It adds to the install. docs/classroom.md gives the command.

kernel:
  # A flavour is offered only if it is named here.
  allowedKernels: [small, medium, large]
  defaultKernelName: small

deployment:
  # Every value must be a string.
  extraEnv:
    EG_PROXIES_KERNELSPECS: |
      small:
        from: python_managed
        memory_limit: 1Gi
        cpu_request: 100m
        cpu_limit: 1
      medium:
        from: python_managed
        memory_request: 512Mi
        memory_limit: 2Gi
        cpu_request: 100m
        cpu_limit: 1
      large:
        from: python_managed
        memory_request: 1Gi
        memory_limit: 4Gi
        cpu_request: 250m
        cpu_limit: 2
        shm_size: 1Gi
        cull_idle_timeout: 30m

    # It holds the kernels and the homes.
    EG_PROXIES_NAMESPACE: classroom
    # From the cluster's default storage class, unless you add EG_PROXIES_HOME_STORAGE_CLASS.
    EG_PROXIES_HOME_SIZE: 2Gi
    EG_PROXIES_EPHEMERAL_STORAGE_LIMIT: 1Gi

    EG_PROXIES_CLIENT_MAY_CHOOSE: "[]"
    # Room for medium and large together, since Jupyter starts a notebook's new kernel before it stops the old one.
    EG_PROXIES_MAX_MEMORY_PER_USER: 6Gi

    # Room for 300 students who log in at once.
    EG_PROXIES_MAX_QUEUED_LAUNCHES: "512"
