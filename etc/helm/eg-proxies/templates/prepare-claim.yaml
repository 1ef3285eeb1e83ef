{{- /*
A new disk belongs to root, and the stock chart sets no `fsGroup`, so this job mounts the claim once with one.
It also shows that the image and the volume can be had, before a running gateway gives way to one that needs them.
It is left out once the gateway has the claim, which a pod on another node would then wait for.
*/}}
{{- $isInUse := false }}
{{- range dig "spec" "template" "spec" "volumes" list (lookup "apps/v1" "Deployment" .Release.Namespace "enterprise-gateway") }}
  {{- $isInUse = or $isInUse (eq "eg-proxies" (dig "persistentVolumeClaim" "claimName" "" .)) }}
{{- end }}
{{- if and .Values.claim.create (not $isInUse) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: eg-proxies-prepare-claim
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {{ .Values.podSecurityContext | default dict | toJson }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      imagePullSecrets:
        {{- range .Values.imagePullSecrets }}
        - name: {{ quote . }}
        {{- end }}
      containers:
        - name: prepare
          image: {{ required "Add --set image=IMAGE, with the gateway's image that you have built." .Values.image | quote }}
          command:
            - sh
            - -c
            - |
              mkdir -p /claim/_sessions /claim/_history && test -w /claim/_sessions && exit
              echo "User $(id -u) cannot write the claim eg-proxies, so its driver has not applied fsGroup."
              echo "Give the volume's top folder to that user, and run this helm command again."
              exit 1
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: claim, mountPath: /claim}
      volumes:
        - name: claim
          persistentVolumeClaim: {claimName: eg-proxies}
{{- end }}
