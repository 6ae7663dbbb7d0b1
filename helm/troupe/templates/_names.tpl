{{/* What every object's name starts with: the release's name, changed only if a Service or a Job could not have it. */}}
{{- define "troupe.name" -}}
{{- if regexMatch "^[a-z][-a-z0-9]{0,43}$" .Release.Name -}}
{{ .Release.Name }}
{{- else -}}
{{ printf "run-%s" .Release.Name | replace "." "-" | trunc 37 }}-{{ sha256sum .Release.Name | trunc 6 }}
{{- end -}}
{{- end }}

{{/* A Job cannot be changed, so a learner or an environment that differs gets a new one, which resumes from the volume. */}}
{{- define "troupe.jobName" -}}
{{- $spec := include "troupe.learnerSpec" . | fromYaml -}}
{{ include "troupe.name" . }}-learner-{{ list $spec .Values.openenv .Values.python .Values.envServer.image | toJson | sha256sum | trunc 8 }}
{{- end }}

{{- define "troupe.claimName" -}}
{{ .Values.storage.existingClaim | default (printf "%s-runs" (include "troupe.name" .)) }}
{{- end }}

{{- define "troupe.tokenSecret" -}}
{{ .Values.token.existingSecret | default (printf "%s-token" (include "troupe.name" .)) }}
{{- end }}

{{/* Empty without TLS. */}}
{{- define "troupe.tlsSecret" -}}
{{- if eq .Values.tls.mode "generated" -}}
{{ include "troupe.name" . }}-tls
{{- else if eq .Values.tls.mode "cert-manager" -}}
{{ include "troupe.name" . }}-certificate
{{- else if eq .Values.tls.mode "secret" -}}
{{ required "tls.mode=secret needs tls.existingSecret" .Values.tls.existingSecret }}
{{- end -}}
{{- end }}

{{- define "troupe.runDirectory" -}}
/runs/{{ .Values.runName | default .Release.Name }}
{{- end }}

{{- define "troupe.learnerHost" -}}
{{ include "troupe.name" . }}-learner.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "troupe.envHost" -}}
{{ include "troupe.name" . }}-env-server.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "troupe.scheme" -}}
{{ eq .Values.tls.mode "none" | ternary "http" "https" }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "troupe.selector" -}}
app.kubernetes.io/name: troupe
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "troupe.labels" -}}
{{- $root := first . -}}
{{ include "troupe.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
helm.sh/chart: troupe-{{ $root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes the root, a component, and what follows the release in the name. More labels may come after it. */}}
{{- define "troupe.metadata" -}}
{{- $root := first . -}}
name: {{ include "troupe.name" $root }}-{{ last . }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "troupe.labels" (initial .) | nindent 2 }}
{{- end }}

{{/* Takes the root, an image's name, and the values that may have `image` and `gpus`. */}}
{{- define "troupe.image" -}}
{{- $root := first . }}{{ $values := last . }}{{ $image := $root.Values.image -}}
{{- $build := empty $values.gpus | ternary "" (printf "-%s" ($image.gpuBuild | default "cuda")) -}}
{{- $tag := printf "%s%s" ($image.tag | default $root.Chart.AppVersion) $build -}}
{{ $values.image | default (printf "%s/troupe-%s:%s" (trimSuffix "/" $image.registry) (index . 1) $tag) | quote }}
{{- end }}

{{/* The one that runs the user's Python, or their agent. */}}
{{- define "troupe.pythonImage" -}}
{{ include "troupe.image" (list . "python" (dict "image" (dig "agent" "image" "" .Values.AsMap | default .Values.python.image))) }}
{{- end }}
