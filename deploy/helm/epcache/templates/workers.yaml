{{- if eq .Values.mode "fleet" }}
{{- $seen := dict }}
{{- range $pool := .Values.fleet.pools }}
{{- if hasKey $seen $pool.name }}{{ fail (printf "Two pools are named %s." $pool.name) }}{{ end }}
{{- $_ := set $seen $pool.name true }}
{{- $own := deepCopy $.Values.worker }}
{{- range $key, $value := $pool }}{{ $_ := set $own $key $value }}{{ end }}
{{- $name := printf "%s-worker-%s" (include "epcache.name" $) $pool.name }}
{{- $worker := dict "root" $ "name" $name "own" $own "volume" (dict "emptyDir" (dict "sizeLimit" $own.scratchSize)) }}
---
{{ include "epcache.settings" $worker }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "epcache.metadata" $worker | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  selector:
    matchLabels:
      {{- include "epcache.selector" $ | nindent 6 }}
      app.kubernetes.io/component: worker-{{ $pool.name }}
  template:
    metadata:
      {{- include "epcache.podMetadata" $worker | nindent 6 }}
      labels:
        {{- include "epcache.labels" $ | nindent 8 }}
        app.kubernetes.io/component: worker-{{ $pool.name }}
    spec:
      {{- include "epcache.pod" $worker | nindent 6 }}
      containers:
        - name: epcache
          args:
            - worker
            - --jobs={{ $own.jobs }}
            {{- range $pool.targets }}
            - {{ printf "--target=%s" . | quote }}
            {{- end }}
          {{- include "epcache.container" $worker | nindent 10 }}
          # A worker has no port, so these read its lease. A rollout waits until the new worker has joined.
          startupProbe:
            exec: {command: [epcache-health]}
            periodSeconds: 5
            timeoutSeconds: 30
            failureThreshold: 60
          livenessProbe:
            exec: {command: [epcache-health, --live]}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
{{- end }}
{{- end }}
