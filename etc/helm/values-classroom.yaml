# A class on Enterprise Gateway's stock chart: three sizes of kernel, a home for each student, and the guardrails on.
# It takes the place of values.yaml. docs/classroom.md gives the commands, which add the image, two tokens and a key.

kernelspecs:
  image: eg-proxies-kernelspecs:0.1.0
  imagePullPolicy: IfNotPresent

logLevel: INFO

kernel:
  # A flavour is offered only if it is named here.
  allowedKernels: [small, medium, large]
  defaultKernelName: small

deployment:
  # Every value must be a string.
  extraEnv:
    PYTHONPATH: /usr/local/share/jupyter/kernels/_lib
    JUPYTER_CONFIG_PATH: /usr/local/share/jupyter/kernels/_config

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

    # One namespace for the class, so that one network policy covers all its kernels.
    EG_PROXIES_NAMESPACE: classroom
    # From the cluster's default storage class, unless you add EG_PROXIES_HOME_STORAGE_CLASS.
    EG_PROXIES_HOME_SIZE: 2Gi
    EG_PROXIES_EPHEMERAL_STORAGE_LIMIT: 1Gi

    EG_PROXIES_MANAGED_ONLY: "true"
    EG_PROXIES_CLIENT_MAY_CHOOSE: "[]"
    # Room for medium and large together, since Jupyter starts a notebook's new kernel before it stops the old one.
    EG_PROXIES_MAX_MEMORY_PER_USER: 6Gi
    EG_PROXIES_MAX_GPUS: "0"
    EG_PROXIES_SERVICE_ACCOUNT_TOKEN: "false"
    EG_LIST_KERNELS: "False"

    # Room for 300 students who log in at once.
    EG_PROXIES_MAX_QUEUED_LAUNCHES: "512"
