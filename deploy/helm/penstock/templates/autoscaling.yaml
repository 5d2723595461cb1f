{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" }}
{{- end }}
{{- /* These are TGI's names for the two gauges. They have no colon, which not every adapter takes. */}}
{{- $targets := dict "tgi_queue_size" $scaling.waitingRequests "tgi_batch_current_size" $scaling.runningRequests }}
{{- if $scaling.keda.prometheusAddress }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "penstock.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "penstock.name" . }}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- include "penstock.scaling" . | nindent 8 }}
  triggers:
    {{- range $metric, $target := $targets }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ quote $scaling.keda.prometheusAddress }}
        query: 'sum(avg_over_time({{ $metric }}{namespace="{{ $.Release.Namespace }}", pod=~"{{ include "penstock.name" $ }}-[^-]+-[^-]+"}[1m]))'
        threshold: {{ quote $target }}
    {{- end }}
{{- else }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "penstock.metadata" . | nindent 2 }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "penstock.name" . }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{- include "penstock.scaling" . | nindent 4 }}
  metrics:
    {{- range $metric, $target := $targets }}
    - type: Pods
      pods:
        metric: {name: {{ $metric }}}
        target: {type: AverageValue, averageValue: {{ quote $target }}}
    {{- end }}
{{- end }}
{{- end }}
