{{- if .Values.claim.create }}
{{- $found := lookup "v1" "PersistentVolumeClaim" .Release.Namespace "eg-proxies" }}
{{- if not (or $found .Values.claim.storageClass) }}
{{- include "If you may not list storage classes and volumes, add --set claim.storageClass=NAME" . }}
{{- end }}
{{- if include "eg-proxies.isOurs" $found }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: eg-proxies
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .Values.claim.accessMode }}]
  {{- with .Values.claim.storageClass | default (dig "spec" "storageClassName" "" $found) }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote .Values.claim.size }}}
{{- end }}
{{- end }}
