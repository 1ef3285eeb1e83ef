# The gateway's image, built from etc/images/gateway.Containerfile. A job runs it once, to hand the new claim to its user.
image: ""
# That job's pod. Give it the gateway's own, because a disk stays in the zone where it is first used.
imagePullSecrets: []
nodeSelector: {}
tolerations: []
# The gateway image's jovyan and users. On a cluster that assigns ids, such as OpenShift, set this to null.
podSecurityContext: {runAsUser: 1000, runAsGroup: 100, fsGroup: 100, fsGroupChangePolicy: OnRootMismatch}

# The claim `eg-proxies` holds the sessions, the saved variables and the history. An uninstall leaves it.
# If you have made a claim of that name yourself, it is used as it is.
claim:
  create: true
  size: 50Gi
  # Empty, it is the cluster's default.
  storageClass: ""
  # More than one gateway replica needs ReadWriteMany.
  accessMode: ReadWriteOnce

# The Secret `eg-proxies` has the keys `user-signing-key` and `admin-token`. An uninstall leaves it.
# If you have made a Secret of that name yourself, it is used as it is.
secret:
  create: true
  # Empty, each is random at first, and is then kept.
  userSigningKey: ""
  adminToken: ""

# Rights beyond those of the stock chart.
role:
  create: true
  # The stock chart's deployment.serviceAccountName
  serviceAccountName: enterprise-gateway-sa
