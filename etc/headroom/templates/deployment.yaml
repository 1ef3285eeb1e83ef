{{- $restricted := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
{{- $labels := dict "app.kubernetes.io/name" .Chart.Name "app.kubernetes.io/instance" .Release.Name }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{ toJson $labels }}
spec:
  replicas: {{ int .Values.replicas }}
  # A rolling update would hold twice the room, and make an autoscaler add nodes for it.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{ toJson $labels }}
  template:
    metadata:
      labels: {{ toJson $labels }}
    spec:
      priorityClassName: {{ .Release.Namespace }}-{{ .Release.Name }}
      # The kernel that preempts this pod waits until it is gone.
      terminationGracePeriodSeconds: 0
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        runAsNonRoot: true
        {{- if not .Values.clusterAssignsIds }}
        runAsUser: 65535
        {{- end }}
        {{- /* After an upgrade with --reuse-values, the value may be missing. */}}
        {{- if ne (toString .Values.seccompProfile) "false" }}
        seccompProfile: {type: RuntimeDefault}
        {{- end }}
      initContainers:
        {{- range $index, $image := rest .Values.images }}
        - name: pull-{{ $index }}
          image: {{ quote $image }}
          command: [/bin/sh, -c, "true"]
          # The image's own may be closed to this user.
          workingDir: /
          securityContext: {{ toJson $restricted }}
        {{- end }}
      containers:
        - name: placeholder
          image: {{ first .Values.images | quote }}
          # As PID 1, a bare `sleep` would ignore SIGTERM.
          command: [/bin/sh, -c, "trap exit TERM; sleep 2147483647 & wait"]
          workingDir: /
          resources:
            requests: {{ toJson .Values.requests }}
            # Kubernetes refuses a request for a GPU that has no equal limit.
            limits: {{ toJson .Values.requests }}
          securityContext: {{ toJson $restricted }}
