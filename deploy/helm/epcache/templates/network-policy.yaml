{{- if .Values.networkPolicy.enabled }}
{{- $name := include "epcache.name" . }}
{{- $policy := .Values.networkPolicy }}
{{- if and (eq .Values.mode "fleet") (not $policy.egress) }}
{{- fail "Give networkPolicy.egress rules for the database and the store, or set networkPolicy.enabled to false." }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "epcache.metadata" (dict "root" . "name" $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "epcache.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- with $policy.egress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "epcache.metadata" (dict "root" . "name" (printf "%s-api" $name)) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "epcache.selector" . | nindent 6 }}
      app.kubernetes.io/component: api
  policyTypes: [Ingress, Egress]
  {{- /* A rule with an empty `from` would let everyone in. */}}
  {{- $from := $policy.from | default list }}
  {{- if (.Values.ingress).enabled }}{{ $from = concat $from (.Values.ingress.from | default list) }}{{ end }}
  {{- with $from }}
  ingress:
    - ports: [{port: http}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
  {{- with $policy.apiEgress }}
  egress:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
