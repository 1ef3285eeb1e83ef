# A kernel may connect only to the gateway's response port, where it reports that it has started. It cannot reach DNS,
# other services or the internet. docs/code-service.md shows how to apply it. The cluster's network plugin must enforce it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: eg-proxies-kernels-egress
spec:
  podSelector:
    matchLabels: {component: kernel}
  policyTypes: [Egress]
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: GATEWAY_NAMESPACE}
          podSelector:
            matchLabels: {gateway-selector: enterprise-gateway}
      ports:
        - {protocol: TCP, port: 8877}
