{{/* Whether this release is to declare an object, given what `lookup` found of it. One that the site made is left alone. */}}
{{- define "eg-proxies.isOurs" }}
{{- if or (not .) (dig "metadata" "annotations" "meta.helm.sh/release-name" "" .) }}true{{ end }}
{{- end }}

{{/*
A `lookup` that the API server forbids ends the command, and no template can catch that.
Helm's error does quote the name of the template, so each of these names is the remedy.
*/}}
{{- define "If you may not add a cluster role, add --set role.create=false. See docs/install.md#without-the-role" }}
{{- $_ := lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" (printf "eg-proxies-optional-in-%s" .Release.Namespace) }}
{{- end }}

{{- define "If you may not list storage classes and volumes, add --set claim.storageClass=NAME" }}
{{- $classes := lookup "storage.k8s.io/v1" "StorageClass" "" "" }}
{{- /* With no cluster, as under `helm template`, there is not even an empty list. */}}
{{- $served := not $classes }}
{{- $names := list }}
{{- range $classes.items }}
  {{- $names = append $names .metadata.name }}
  {{- $served = or $served (eq "true" (dig "metadata" "annotations" "storageclass.kubernetes.io/is-default-class" "" .)) }}
{{- end }}
{{- if not $served }}
  {{- range (lookup "v1" "PersistentVolume" "" "").items }}
    {{- $for := dig "spec" "claimRef" dict . }}
    {{- $served = or $served (eq (printf "%v/%v" $for.namespace $for.name) (printf "%s/eg-proxies" $.Release.Namespace)) }}
  {{- end }}
{{- end }}
{{- if not $served }}
  {{- $choice := ternary "It has no other class either, so supply a volume yourself" (printf "Add --set claim.storageClass=NAME, with one of: %s" (join ", " $names)) (empty $names) }}
  {{- fail (printf "This cluster has no default storage class, so the claim for sessions, saves and the history would get no volume. %s. See docs/install.md#without-a-default-storage-class" $choice) }}
{{- end }}
{{- end }}
