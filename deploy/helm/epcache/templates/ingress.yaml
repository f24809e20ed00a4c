{{- /* After `helm upgrade --reuse-values`, there may be no `ingress`. */}}
{{- if (.Values.ingress).enabled }}
{{- $name := include "epcache.name" . }}
{{- $ingress := .Values.ingress }}
{{- $host := required "Set ingress.host." $ingress.host }}
{{- if and $ingress.tls.enabled (not $ingress.tls.secretName) }}
{{- fail "Set ingress.tls.secretName. If TLS ends elsewhere, set ingress.tls.enabled to false." }}
{{- end }}
{{- if and .Values.networkPolicy.enabled (not $ingress.from) }}
{{- fail "Name the ingress controller's pods in ingress.from, or set networkPolicy.enabled to false." }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "epcache.metadata" (dict "root" . "name" $name) | nindent 2 }}
  {{- with $ingress.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if $ingress.tls.enabled }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote $ingress.tls.secretName }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $name }}
                port: {name: http}
{{- end }}
