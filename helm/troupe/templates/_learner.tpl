{{/* The spec of the learner's Job, which is named after its hash. */}}
{{- define "troupe.learnerSpec" -}}
{{- $values := deepCopy .Values.learner }}
{{- $checks := and .Values.envServer.enabled .Values.envServer.check (not .Values.python.target) }}
{{- $checksPython := and .Values.envServer.check .Values.python.target }}
{{- if $checks }}
{{- $_ := set $values "envFrom" (concat (.Values.envServer.envFrom | default list) ($values.envFrom | default list)) }}
{{- end }}
{{- /* After an upgrade the new learner waits for the old one to go. Every node is in one such domain. */}}
{{- /* Autopilot and EKS Auto Mode do not support the label of the operating system, and only clouds have a region. */}}
{{- $everywhere := empty .Values.platform | ternary "kubernetes.io/os" "topology.kubernetes.io/region" }}
{{- $alone := dict "topologyKey" $everywhere "labelSelector" (dict "matchLabels" (include "troupe.selector" (list . "learner") | fromYaml)) }}
{{- $required := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $terms := append (dig "podAntiAffinity" $required list ($values.affinity | default dict)) $alone }}
{{- $_ := set $values "affinity" (mergeOverwrite ($values.affinity | default dict) (dict "podAntiAffinity" (dict $required $terms))) }}
{{- $pod := dict "root" . "component" "learner" "values" $values "readsRun" true "metrics" .Values.metrics.enabled -}}
backoffLimit: {{ int $values.backoffLimit }}
{{- with $values.activeDeadlineSeconds }}
activeDeadlineSeconds: {{ int . }}
{{- end }}
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
    # Stopped, and resumable.
    - action: Ignore
      onExitCodes: {containerName: learner, operator: In, values: [75]}
    # The input is wrong.
    - action: FailJob
      onExitCodes: {containerName: learner, operator: In, values: [2]}
    {{- if $checksPython }}
    - action: FailJob
      onExitCodes: {containerName: check-env, operator: In, values: [2]}
    {{- end }}
template:
  metadata:
    {{- include "troupe.podMetadata" $pod | nindent 4 }}
  spec:
    {{- include "troupe.placement" $pod | nindent 4 }}
    restartPolicy: Never
    terminationGracePeriodSeconds: {{ int $values.terminationGracePeriodSeconds }}
    # As process 1, a learner that is still loading its model would not see SIGTERM.
    shareProcessNamespace: true
    {{- if or $checksPython .Values.wandb.enabled }}
    initContainers:
    {{- end }}
    {{- if $checksPython }}
      - name: check-env
        image: {{ include "troupe.pythonImage" . }}
        workingDir: /config
        command: [python, -m, troupe, serve, --dry-run, {{ quote .Values.python.target }}]
        {{- include "troupe.container" (dict "root" . "values" .Values.envServer) | nindent 8 }}
        {{- include "troupe.env" (list (dict "HOME" "/tmp") .Values.env .Values.envServer.env) | nindent 8 }}
        volumeMounts:
          {{- include "troupe.mounts" $pod | nindent 10 }}
    {{- end }}
    {{- if .Values.wandb.enabled }}
      - name: wandb
        restartPolicy: Always
        image: {{ include "troupe.image" (list . "python" .Values.wandb) }}
        command: [troupe-wandb, {{ include "troupe.runDirectory" . | quote }}]
        {{- include "troupe.container" (dict "root" . "values" .Values.wandb) | nindent 8 }}
        {{- $variables := dict "HOME" "/tmp" }}
        {{- if .Values.secrets.wandb.name }}
        {{- $_ := set $variables "WANDB_API_KEY" (dict "secretKeyRef" .Values.secrets.wandb) }}
        {{- end }}
        {{- include "troupe.env" (list $variables .Values.wandb.env) | nindent 8 }}
        volumeMounts:
          - {name: tmp, mountPath: /tmp}
          - {name: runs, mountPath: /runs}
    {{- end }}
    containers:
      - name: learner
        image: {{ include "troupe.image" (list . "learner" $values) }}
        workingDir: /config
        args:
          - --out={{ include "troupe.runDirectory" . }}
          - --bind={{ .Values.bindHost }}:50051
          - --report-bind=127.0.0.1:8080
          {{- $sampling := int $values.samplingGpus }}
          {{- $training := sub (int $values.gpus) $sampling | int }}
          {{- if and $sampling (lt $training 1) }}
          {{- fail "learner.samplingGpus must be less than learner.gpus, so that one is left to train" }}
          {{- end }}
          - --local-actors={{ max (int $values.localActors) (min $sampling 1) }}
          - --set=device={{ if $training }}cuda:{{ until $training | join "," }}{{ else }}cpu{{ end }}
          {{- if $sampling }}
          - --set=actor.device=cuda:{{ untilStep $training (int $values.gpus) 1 | join "," }}
          {{- end }}
          - --set=threads=$(CORES)
          - --set=wandb.launch=false
          {{- if .Values.model.claim }}
          - {{ printf "/models/%s" .Values.model.path | clean | printf "--set=model.name=%s" | quote }}
          {{- end }}
          {{- if .Values.envServer.enabled }}
          - --set=env.urls={{ include "troupe.scheme" . }}://{{ include "troupe.envHost" . }}:50052
          {{- end }}
          {{- if $checks }}
          - --check-env
          {{- end }}
          {{- include "troupe.flags" $pod | nindent 10 }}
        {{- include "troupe.container" $pod | nindent 8 }}
        {{- /* On the volume, so that a learner that was evicted does not download the model again. */}}
        {{- $variables := dict "HF_HOME" "/runs/.cache/huggingface" "XDG_CACHE_HOME" "/runs/.cache" }}
        {{- if .Values.secrets.hub.name }}
        {{- $_ := set $variables "HF_TOKEN" (dict "secretKeyRef" .Values.secrets.hub) }}
        {{- end }}
        {{- $inherited := ternary .Values.envServer.env dict $checks }}
        {{- include "troupe.env" (list (include "troupe.variables" $pod | fromYaml) $variables .Values.env $inherited $values.env) | nindent 8 }}
        ports:
          - {name: grpc, containerPort: 50051}
          {{- if $pod.metrics }}
          - {name: metrics, containerPort: 9090}
          {{- end }}
        {{- include "troupe.probes" (list "grpc: {port: 50051}" $values.startupSeconds) | nindent 8 }}
        volumeMounts:
          - {name: runs, mountPath: /runs}
          {{- with .Values.model.claim }}
          - {name: {{ include "troupe.volumeOf" (list $pod .) }}, mountPath: /models, readOnly: true}
          {{- end }}
          {{- include "troupe.mounts" $pod | nindent 10 }}
    volumes:
      - name: runs
        persistentVolumeClaim: {claimName: {{ include "troupe.claimName" . | quote }}}
      {{- if and .Values.model.claim (include "troupe.volumeOf" (list $pod .Values.model.claim) | eq "models") }}
      - name: models
        persistentVolumeClaim: {claimName: {{ quote .Values.model.claim }}, readOnly: true}
      {{- end }}
      {{- include "troupe.volumes" $pod | nindent 6 }}
{{- end }}
