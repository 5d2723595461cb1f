{{- if .Values.inferencePool.enabled }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "penstock.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "penstock.servers" . | nindent 6 }}
  targetPorts:
    - number: {{ include "penstock.port" . }}
  endpointPickerRef:
    name: {{ include "penstock.pickerName" . }}
    port: {number: 9002}
    failureMode: {{ .Values.inferencePool.picker.failureMode }}
{{- end }}
