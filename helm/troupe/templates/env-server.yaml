{{- $values := .Values.envServer }}
{{- $agent := .Values.agent | default dict }}
{{- $python := and (not $agent.enabled) .Values.python.target }}
{{- $openenv := .Values.openenv }}
{{- if and $python $openenv.image }}
{{- fail "give python.target or openenv.image, not both" }}
{{- else if and (or $python $openenv.image) (not $values.enabled) }}
{{- fail "python.target and openenv.image run in the env-servers' pods, so they need envServer.enabled" }}
{{- else if and $agent.enabled (or $openenv.image (not $values.enabled)) }}
{{- fail "agent.enabled needs envServer.enabled, and no openenv.image" }}
{{- else if and $agent.image (not $agent.enabled) }}
{{- fail "agent.image needs agent.enabled" }}
{{- else if and .Values.python.image (not .Values.python.target) }}
{{- fail "python.image needs python.target, such as my_env.py:env" }}
{{- else if $values.enabled }}
{{- $pod := dict "root" . "component" "env-server" "values" $values "readsRun" true "metrics" (and .Values.metrics.enabled (not $python)) }}
{{- $cores := include "troupe.cores" $values | fromYaml }}
{{- include "troupe.deployment" $pod }}
    spec:
      {{- include "troupe.placement" $pod | nindent 6 }}
      {{- if $agent.enabled }}
      # So that process 1 is one that reaps what an agent leaves behind.
      shareProcessNamespace: true
      {{- end }}
      {{- if $openenv.image }}
      initContainers:
        # It starts first and stops last. It may run what the model writes, so it is given no credential.
        - name: openenv
          restartPolicy: Always
          image: {{ quote $openenv.image }}
          {{- range $key := list "command" "args" }}
          {{- with get $openenv $key }}
          {{ $key }}: {{ toJson . }}
          {{- end }}
          {{- end }}
          {{- include "troupe.container" (dict "root" . "values" $openenv) | nindent 10 }}
          {{- $variables := dict "HOME" "/tmp" "OMP_NUM_THREADS" (include "troupe.cores" $openenv | fromYaml) }}
          {{- include "troupe.env" (list $variables $openenv.env) | nindent 10 }}
          {{- with $openenv.startupSeconds }}
          {{- include "troupe.probes" (list (printf "tcpSocket: {port: %d}" (int $openenv.port)) .) | nindent 10 }}
          {{- end }}
          volumeMounts:
            - {name: openenv-tmp, mountPath: /tmp}
            {{- range $openenv.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      {{- end }}
      containers:
        - name: env-server
          workingDir: /config
          {{- if $python }}
          image: {{ include "troupe.pythonImage" . }}
          command: [python, -m, troupe, serve]
          args:
            - {{ quote $python }}
            - --bind={{ .Values.bindHost }}:50052
            {{- if include "troupe.tlsSecret" . }}
            - --tls-cert=/credentials/tls.crt
            - --tls-key=/credentials/tls.key
            {{- end }}
            {{- range $values.args }}
            - {{ quote . }}
            {{- end }}
          {{- $token := dict "secretKeyRef" (dict "name" (include "troupe.tokenSecret" .) "key" "token") }}
          {{- $variables := dict "HOME" "/tmp" "OMP_NUM_THREADS" $cores "TROUPE_TOKEN" $token }}
          {{- include "troupe.env" (list $variables .Values.env $values.env) | nindent 10 }}
          # Python's server does not answer health checks in clear on a port with TLS.
          {{- include "troupe.probes" (list "tcpSocket: {port: 50052}" 600) | nindent 10 }}
          {{- else }}
          {{- if $agent.enabled }}
          image: {{ include "troupe.pythonImage" . }}
          command: [env-server]
          {{- else }}
          image: {{ include "troupe.image" (list . "env-server" $values) }}
          {{- end }}
          args:
            - --bind={{ .Values.bindHost }}:50052
            {{- with .Values.python.target }}
            - {{ printf "--set=env.python=%s" . | quote }}
            {{- end }}
            {{- include "troupe.flags" $pod | nindent 12 }}
          {{- $variables := include "troupe.variables" $pod | fromYaml | merge (dict "TOKIO_WORKER_THREADS" $cores) }}
          {{- include "troupe.env" (list $variables .Values.env $values.env) | nindent 10 }}
          {{- include "troupe.probes" (list "grpc: {port: 50052}" 600) | nindent 10 }}
          {{- end }}
          {{- include "troupe.container" $pod | nindent 10 }}
          ports:
            - {name: grpc, containerPort: 50052}
            {{- if $pod.metrics }}
            - {name: metrics, containerPort: 9090}
            {{- end }}
          volumeMounts:
            {{- include "troupe.mounts" $pod | nindent 12 }}
      volumes:
        {{- if $openenv.image }}
        - {name: openenv-tmp, emptyDir: {}}
        {{- end }}
        {{- include "troupe.volumes" $pod | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "troupe.metadata" (list . "env-server" "env-server") | nindent 2 }}
spec:
  # Headless, so that an actor sees every replica and spreads its episodes over them.
  clusterIP: None
  selector:
    {{- include "troupe.selector" (list . "env-server") | nindent 4 }}
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
{{- if $values.autoscaling.enabled }}
---
{{- $target := dict "type" "AverageValue" "averageValue" (int $values.autoscaling.episodesPerReplica | toString) }}
{{- $follows := dict "type" "Pods" "pods" (dict "metric" (dict "name" "troupe_env_open_episodes") "target" $target) }}
{{- if $python }}
{{- $follows = dict "type" "Resource" "resource" (dict "name" "cpu" "target" (dict "type" "Utilization" "averageUtilization" 70)) }}
{{- end }}
{{ include "troupe.autoscaler" (set $pod "follows" $follows) }}
{{- end }}
{{- end }}
