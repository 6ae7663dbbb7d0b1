{{- $values := .Values.actor }}
{{- $pod := dict "root" . "component" "actor" "values" $values "metrics" .Values.metrics.enabled }}
{{- include "troupe.deployment" $pod }}
    spec:
      {{- include "troupe.placement" $pod | nindent 6 }}
      containers:
        - name: actor
          image: {{ include "troupe.image" (list . "actor" $values) }}
          args:
            - --learner={{ include "troupe.scheme" . }}://{{ include "troupe.learnerHost" . }}:50051
            - --threads=$(CORES)
            {{- with $values.episodes }}
            - --episodes={{ int . }}
            {{- end }}
            {{- with $values.kvCacheMib }}
            - --kv-cache-mib={{ int . }}
            {{- end }}
            {{- if $values.gpus }}
            - --device=cuda
            {{- end }}
            {{- include "troupe.flags" $pod | nindent 12 }}
          {{- include "troupe.container" $pod | nindent 10 }}
          {{- include "troupe.env" (list (include "troupe.variables" $pod | fromYaml) .Values.env $values.env) | nindent 10 }}
          {{- if $pod.metrics }}
          ports:
            - {name: metrics, containerPort: 9090}
          # An actor serves nothing else. One that is stuck loses its leases.
          {{- include "troupe.probes" (list "tcpSocket: {port: 9090}" 120) | nindent 10 }}
          {{- end }}
          volumeMounts:
            {{- include "troupe.mounts" $pod | nindent 12 }}
      volumes:
        {{- include "troupe.volumes" $pod | nindent 8 }}
{{- if $values.autoscaling.enabled }}
---
{{- /* One replica for each actor that is wanted. */}}
{{- $learner := dict "apiVersion" "v1" "kind" "Service" "name" (printf "%s-learner" (include "troupe.name" .)) }}
{{- $demand := dict "describedObject" $learner "metric" (dict "name" "troupe_learner_actors_wanted") "target" (dict "type" "AverageValue" "averageValue" "1") }}
{{ include "troupe.autoscaler" (set $pod "follows" (dict "type" "Object" "object" $demand)) }}
{{- end }}
