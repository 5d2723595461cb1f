{{/* It leaves room for "-picker" in a Service's 63 characters. */}}
{{- define "penstock.name" -}}
{{- ternary .Release.Name (printf "%s-penstock" .Release.Name) (contains "penstock" .Release.Name) | trunc 56 | trimSuffix "-" -}}
{{- end }}

{{- define "penstock.pickerName" -}}
{{ include "penstock.name" . }}-picker
{{- end }}

{{/* Above 1023, since a cluster need not let a user other than root have port 80. */}}
{{- define "penstock.port" -}}8080{{- end }}

{{- define "penstock.instance" -}}
app.kubernetes.io/name: penstock
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "penstock.servers" -}}
{{ include "penstock.instance" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "penstock.pickers" -}}
{{ include "penstock.instance" . }}
app.kubernetes.io/component: picker
{{- end }}

{{- define "penstock.labels" -}}
{{ include "penstock.instance" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "penstock.metadata" -}}
name: {{ include "penstock.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "penstock.labels" . | nindent 2 }}
{{- end }}

{{- define "penstock.pickerMetadata" -}}
name: {{ include "penstock.pickerName" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "penstock.labels" . | nindent 2 }}
{{- end }}

{{/* The server's variables. They are not flags, so that `args` wins over them. */}}
{{- define "penstock.variables" -}}
{{- $gpus := int .Values.gpus }}
{{- if le (int .Values.drain.timeoutSeconds) (int .Values.drain.delaySeconds) }}
{{- fail "drain.timeoutSeconds includes drain.delaySeconds, so it must be the larger" }}
{{- end }}
MODEL_ID: {{ .Values.model.id | quote }}
{{- with .Values.model.revision }}
REVISION: {{ quote . }}
{{- end }}
HOSTNAME: {{ .Values.listenAddress | quote }}
PORT: {{ include "penstock.port" . | quote }}
JSON_OUTPUT: "true"
DRAIN_DELAY: {{ int .Values.drain.delaySeconds | quote }}
GRACEFUL_TERMINATION_TIMEOUT: {{ int .Values.drain.timeoutSeconds | quote }}
{{- if $gpus }}
DEVICE: cuda
NUM_SHARD: {{ quote $gpus }}
{{- else }}
DEVICE: cpu
{{- /* The CUDA image would otherwise be given every card of its node. */}}
NVIDIA_VISIBLE_DEVICES: void
{{- end }}
{{- end }}

{{- define "penstock.scaling" -}}
scaleDown:
  stabilizationWindowSeconds: {{ int .Values.autoscaling.scaleDownAfterSeconds }}
  policies:
    - {type: Pods, value: 1, periodSeconds: 120}
{{- end }}
