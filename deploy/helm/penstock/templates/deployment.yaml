{{- $variables := include "penstock.variables" . | fromYaml }}
{{- range .Values.env }}{{ $_ := unset $variables .name }}{{ end }}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if .Values.gpus }}{{ $_ := merge $resources (dict "limits" (dict .Values.gpuResource (int .Values.gpus))) }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "penstock.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "penstock.servers" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "penstock.servers" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- /* A variable is read once, so a new key needs new pods. */}}
        checksum/secret: {{ list .Values.apiKey.value .Values.hubToken.value | toJson | sha256sum | quote }}
        {{- if not .Values.podMonitor.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ include "penstock.port" . | quote }}
        {{- end }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # Every flag has a variable, which those of a neighbouring Service could set.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The server itself tells whoever is left at its deadline, and needs a moment for that.
      terminationGracePeriodSeconds: {{ add .Values.drain.timeoutSeconds 10 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- range $field := list "serviceAccountName" "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: penstock
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion (ternary "-cpu" "" (not .Values.gpus))) }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- with .Values.args }}
          args:
            {{- range . }}
            {{- /* A number is written out in full, and not as 1e+06. */}}
            - {{ ternary . (toJson .) (kindIs "string" .) | quote }}
            {{- end }}
          {{- end }}
          env:
            {{- range $name, $value := $variables }}
            - {name: {{ $name }}, value: {{ quote $value }}}
            {{- end }}
            {{- range $name, $secret := dict "API_KEY" .Values.apiKey "HF_TOKEN" .Values.hubToken }}
            {{- if or $secret.existingSecret $secret.value }}
            - name: {{ $name }}
              valueFrom:
                secretKeyRef:
                  name: {{ $secret.existingSecret | default (include "penstock.name" $) | quote }}
                  key: {{ quote $secret.key }}
            {{- end }}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - {name: http, containerPort: {{ include "penstock.port" . }}}
          # The port opens once the model is loaded.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # It holds while the server restarts its shards, so that open streams go on.
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # So that `kubectl describe` shows why a model did not load.
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: {{ .Values.data.readOnly }}}
            - {name: tmp, mountPath: /tmp}
            {{- if gt (int .Values.gpus) 1 }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: data
          {{- with .Values.data.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: {{ $.Values.data.readOnly }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        # A model's archive is unpacked here.
        - {name: tmp, emptyDir: {}}
        {{- if gt (int .Values.gpus) 1 }}
        # For NCCL.
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        {{- end }}
        {{- with .Values.extraVolumes }}{{ toYaml . | nindent 8 }}{{ end }}
