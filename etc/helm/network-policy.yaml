# Only the gateway may connect to a kernel. Without this, any pod can subscribe to any kernel's output.
# Apply it in each namespace where kernels run, as docs/security.md shows. The cluster's network plugin must enforce it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: eg-proxies-kernels
spec:
  podSelector:
    matchLabels: {component: kernel}
    # A Spark driver must be open to its executors, and no selector can say "those of the same kernel".
    matchExpressions:
      - {key: spark-role, operator: DoesNotExist}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: GATEWAY_NAMESPACE}
          podSelector:
            matchLabels: {gateway-selector: enterprise-gateway}
