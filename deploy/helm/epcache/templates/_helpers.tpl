{{/* Short enough for "-worker-" and a pool's name. A cut name gets a digest, so that two releases never share one. */}}
{{- define "epcache.name" -}}
{{- $name := contains "epcache" .Release.Name | ternary .Release.Name (printf "%s-epcache" .Release.Name) | replace "." "-" -}}
{{- if not (regexMatch "^[a-z]" $name) }}{{ $name = printf "epcache-%s" $name }}{{ end -}}
{{- if gt (len $name) 35 }}{{ $name = printf "%s-%s" (trunc 26 $name) (sha256sum .Release.Name | trunc 8) }}{{ end -}}
{{- $name -}}
{{- end }}

{{- define "epcache.selector" -}}
app.kubernetes.io/name: epcache
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "epcache.labels" -}}
{{ include "epcache.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The rest take a dict: `root`, `name`, and `own`, which is the values of the API or of one pool. */}}

{{- define "epcache.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "epcache.labels" .root | nindent 2 }}
{{- end }}

{{/* Variables and not a TOML file, in which Helm would write whole numbers as floats. */}}
{{- define "epcache.settings" -}}
{{- $values := .root.Values -}}
{{- $settings := dict "shutdown_timeout" .own.shutdownTimeout -}}
{{- $variables := dict -}}
{{- range list $values.settings .own.settings }}
  {{- range $name, $value := . }}{{ $_ := set $settings $name $value }}{{ end }}
{{- end }}
{{- if eq $values.mode "fleet" }}
  {{- $_ := set $settings "store_url" $values.fleet.store.url }}
  {{- with $values.fleet.store.region }}{{ $_ := set $variables "AWS_REGION" . }}{{ end }}
  {{- with $values.fleet.store.endpoint }}{{ $_ := set $variables "AWS_ENDPOINT_URL" . }}{{ end }}
{{- end }}
{{- range $name, $value := $settings }}
  {{- if not (kindIs "invalid" $value) }}
    {{- $_ := set $variables (printf "EPCACHE_%s" (upper $name)) (kindIs "string" $value | ternary $value (toJson $value)) }}
  {{- end }}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "epcache.metadata" . | nindent 2 }}
data:
  {{- toYaml $variables | nindent 2 }}
{{- end }}

{{- define "epcache.podMetadata" -}}
annotations:
  {{- toYaml (merge (dict "checksum/settings" (include "epcache.settings" . | sha256sum)) .own.podAnnotations) | nindent 2 }}
{{- end }}

{{/* Also takes `volume`, the source of /data. */}}
{{- define "epcache.pod" -}}
# A Service named epcache would otherwise set EPCACHE_PORT to tcp://...
enableServiceLinks: false
automountServiceAccountToken: false
# Beyond the timeout: the pause before SIGTERM, and handing jobs back.
terminationGracePeriodSeconds: {{ add .own.shutdownTimeout 20 }}
securityContext:
  {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
nodeSelector:
  {{- toYaml (merge (dict "kubernetes.io/arch" "amd64" "kubernetes.io/os" "linux") .own.nodeSelector) | nindent 2 }}
{{- range $key, $value := pick .own "serviceAccountName" "tolerations" "affinity" }}
{{- if $value }}
{{ toYaml (dict $key $value) }}
{{- end }}
{{- end }}
{{- with (merge (deepCopy (.own.image | default dict)) .root.Values.image).pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
volumes:
  {{- toYaml (prepend .own.volumes (merge (dict "name" "data") .volume)) | nindent 2 }}
{{- end }}

{{- define "epcache.container" -}}
{{- $values := .root.Values -}}
{{- $own := .own.image | default dict -}}
{{- $image := merge (deepCopy $own) $values.image -}}
{{- $repository := required "Set image.repository. No image is published: build docker/Dockerfile and push it." $image.repository -}}
{{- /* The common digest is not that of a pool's own tag or repository. */ -}}
{{- $digest := or $own.tag $own.repository | empty | ternary $image.digest $own.digest -}}
{{- if $digest -}}
image: {{ printf "%s@%s" $repository $digest | quote }}
{{- else -}}
image: {{ printf "%s:%s" $repository ($image.tag | default .root.Chart.AppVersion) | quote }}
{{- end }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
resources:
  {{- toYaml .own.resources | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
envFrom:
  - configMapRef: {name: {{ .name }}}
{{- $env := .own.env }}
{{- if eq $values.mode "fleet" }}
  {{- with $values.fleet.store.secretName }}
  - secretRef: {name: {{ quote . }}}
  {{- end }}
  {{- $secret := dict "name" $values.fleet.database.secretName "key" $values.fleet.database.key }}
  {{- $env = prepend $env (dict "name" "EPCACHE_DATABASE_URL" "valueFrom" (dict "secretKeyRef" $secret)) }}
{{- end }}
{{- with $env }}
env:
  {{- toYaml . | nindent 2 }}
{{- end }}
# One mount for all of it: blobs are renamed and linked between its folders.
volumeMounts:
  {{- toYaml (prepend .own.volumeMounts (dict "name" "data" "mountPath" "/data")) | nindent 2 }}
{{- end }}
