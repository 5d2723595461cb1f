{{- if .Values.route.parentRefs }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "penstock.metadata" . | nindent 2 }}
spec:
  parentRefs: {{- toYaml .Values.route.parentRefs | nindent 4 }}
  {{- with .Values.route.hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  # A timeout of 0s is none. A gateway's own, often 15 s, would cut a stream.
  rules:
    {{- if .Values.inferencePool.enabled }}
    - matches:
        {{- range .Values.inferencePool.paths }}
        - path: {type: Exact, value: {{ quote . }}}
        {{- end }}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "penstock.name" . }}}
      timeouts: {request: 0s}
    {{- end }}
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {name: {{ include "penstock.name" . }}, port: {{ int .Values.service.port }}}
      timeouts: {request: 0s}
{{- end }}
