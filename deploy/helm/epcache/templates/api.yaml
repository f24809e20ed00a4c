{{- $name := include "epcache.name" . }}
{{- $fleet := eq .Values.mode "fleet" }}
{{- $volume := dict "persistentVolumeClaim" (dict "claimName" (.Values.single.volume.existingClaim | default $name)) }}
{{- if $fleet }}{{ $volume = dict "emptyDir" (dict "sizeLimit" .Values.api.scratchSize) }}{{ end }}
{{- $api := dict "root" . "name" (printf "%s-api" $name) "own" .Values.api "volume" $volume }}
{{- include "epcache.settings" $api }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "epcache.metadata" $api | nindent 2 }}
spec:
  {{- if $fleet }}
  replicas: {{ .Values.fleet.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- else }}
  # One server uses a data folder at a time.
  replicas: 1
  strategy:
    type: Recreate
  {{- end }}
  selector:
    matchLabels:
      {{- include "epcache.selector" . | nindent 6 }}
      app.kubernetes.io/component: api
  template:
    metadata:
      {{- include "epcache.podMetadata" $api | nindent 6 }}
      labels:
        {{- include "epcache.labels" . | nindent 8 }}
        app.kubernetes.io/component: api
    spec:
      {{- include "epcache.pod" $api | nindent 6 }}
      {{- if $fleet }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "epcache.selector" . | nindent 14 }}
              app.kubernetes.io/component: api
      {{- end }}
      initContainers:
        # The server starts only once there is a token, and `kubectl exec` can make one only once it has started.
        - name: lock
          command: [epcache-lock]
          {{- include "epcache.container" $api | nindent 10 }}
      containers:
        - name: epcache
          args: [serve, --host, 0.0.0.0, --port, "8000", --jobs, {{ $fleet | ternary 0 .Values.single.jobs | quote }}]
          {{- include "epcache.container" $api | nindent 10 }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          # Not /readyz: no restart mends the database or the store.
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          {{- if $fleet }}
          # Requests still arrive until every node has dropped the endpoint.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "epcache.metadata" (dict "root" . "name" $name) | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "epcache.selector" . | nindent 4 }}
    app.kubernetes.io/component: api
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
{{- if $fleet }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "epcache.metadata" $api | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "epcache.selector" . | nindent 6 }}
      app.kubernetes.io/component: api
{{- end }}
