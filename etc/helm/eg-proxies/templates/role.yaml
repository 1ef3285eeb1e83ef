{{- if .Values.role.create }}
{{- include "If you may not add a cluster role, add --set role.create=false. See docs/install.md#without-the-role" . }}
# Rights beyond those of the stock chart. Kernels run without them: docs/install.md says what they add.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: eg-proxies-optional-in-{{ .Release.Namespace }}
rules:
  # To turn Pod Security on in a user's namespace, when Spark first runs there.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [patch]
  # To change a running kernel's memory limit in place, for `%kernel memory` and `memory_growth`.
  - apiGroups: [""]
    resources: [pods/resize]
    verbs: [patch]
  # To save a kernel when Karpenter gives up its spot node, and to tell that from a node's planned replacement.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims]
    verbs: [get]
  # To give a pod from the warm pool the labels of the kernel that claims it.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  # To let only the gateway connect to the kernels in a namespace that eg-proxies makes.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: eg-proxies-optional-in-{{ .Release.Namespace }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: eg-proxies-optional-in-{{ .Release.Namespace }}
subjects:
  - kind: ServiceAccount
    name: {{ quote .Values.role.serviceAccountName }}
    namespace: {{ quote .Release.Namespace }}
{{- end }}
