# Keep them few and large: each one that is preempted is more work for the scheduler.
replicas: 2

# What one placeholder holds. It must fit on one node.
requests:
  memory: 4Gi
  cpu: "1"

# Pulled onto each placeholder's node. Each must hold /bin/sh. The placeholder sleeps in the first.
images:
  - elyra/kernel-py:3.3.0
imagePullSecrets: []

# Below kernels, which have 0 unless they name a class. The cluster autoscaler adds no node for pods below -10.
priority: -10

# Match the kernelspecs', so that the room is where kernels can use it.
nodeSelector: {}
tolerations: []

# As the settings seccomp_profile and cluster_assigns_ids. OpenShift's anyuid needs the first off, and its
# restricted-v2 needs the second on.
seccompProfile: true
clusterAssignsIds: false
