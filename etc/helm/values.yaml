# Overrides for Enterprise Gateway's stock chart. They need the chart in etc/helm/eg-proxies, and the image of
# etc/images/gateway.Containerfile as `image`. The README gives the commands.

# The chart mounts one volume, at /usr/local/share/jupyter/kernels. The image keeps its kernelspecs elsewhere.
kernelspecs:
  image: ""
kernelspecsPvc:
  enabled: true
  name: eg-proxies

deployment:
  # The chart has no value for the strategy, but copies this one into the Deployment as it is written.
  # By default the old pod would stay until the new one runs, which on another node cannot get the old one's disk.
  replicas: |-
    1
      strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  # Values must be strings, and must not repeat a name that the chart sets. EG_PROXIES_* settings go here.
  extraEnv:
    EG_PROXIES_ACCESS_SECRET: eg-proxies
    EG_PROXIES_MANAGED_ONLY: "true"
    EG_KERNEL_SESSION_PERSISTENCE: "True"
    # Saved variables lie beside the sessions.
    EG_PERSISTENCE_ROOT: /usr/local/share/jupyter/kernels/_sessions
    EG_PROXIES_HISTORY_PATH: /usr/local/share/jupyter/kernels/_history/history.sqlite

# The chart's DEBUG logs every request and every start's variables.
logLevel: INFO

# The chart's NodePort would open the gateway's two ports, with no TLS, on every node.
service:
  type: ClusterIP

# The image puller holds each node's container runtime, and has no token with which to list the kernelspecs.
# The chart in etc/headroom pulls images ahead of time with no privileges.
kip:
  enabled: false

kernel:
  defaultKernelName: python_managed
  # Helm replaces a list whole: the chart's own entries are repeated, and a site adds its own.
  allowedKernels:
    - python_managed
    - python_gpu_managed
    - r_managed
    - scala_managed
    - r_kubernetes
    - python_kubernetes
    - python_tf_kubernetes
    - python_tf_gpu_kubernetes
    - scala_kubernetes
    - spark_r_kubernetes
    - spark_python_kubernetes
    - spark_scala_kubernetes
    - spark_python_operator
