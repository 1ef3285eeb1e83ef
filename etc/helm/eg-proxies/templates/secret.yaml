{{- if .Values.secret.create }}
{{- $found := lookup "v1" "Secret" .Release.Namespace "eg-proxies" }}
{{- if include "eg-proxies.isOurs" $found }}
apiVersion: v1
kind: Secret
metadata:
  name: eg-proxies
  annotations: {helm.sh/resource-policy: keep}
data:
  {{- range $key, $given := dict "user-signing-key" .Values.secret.userSigningKey "admin-token" .Values.secret.adminToken }}
  {{ $key }}: {{ b64enc $given | default (dig "data" $key "" $found) | default (randAlphaNum 48 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- end }}
