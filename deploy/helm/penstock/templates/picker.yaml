{{- if .Values.inferencePool.enabled }}
{{- $name := include "penstock.pickerName" . }}
{{- $picker := .Values.inferencePool.picker }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "penstock.pickerMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "penstock.pickerMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [inference.networking.k8s.io], resources: [inferencepools], verbs: [get, list, watch]}
  - apiGroups: [inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "penstock.pickerMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "penstock.pickerMetadata" . | nindent 2 }}
data:
  # The gauges behind these scores have the names that the picker reads by default.
  picker.yaml: |
    apiVersion: inference.networking.x-k8s.io/v1alpha1
    kind: EndpointPickerConfig
    plugins: [{type: prefix-cache-scorer}, {type: queue-scorer}, {type: kv-cache-utilization-scorer}]
    schedulingProfiles:
      - name: default
        plugins:
          - {pluginRef: prefix-cache-scorer, weight: 3}
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
---
apiVersion: v1
kind: Service
metadata: {{- include "penstock.pickerMetadata" . | nindent 2 }}
spec:
  selector: {{- include "penstock.pickers" . | nindent 4 }}
  ports:
    - {name: grpc-ext-proc, port: 9002, targetPort: grpc, appProtocol: http2}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "penstock.pickerMetadata" . | nindent 2 }}
spec:
  # It remembers which replica has seen which prefix, so there is only one.
  replicas: 1
  selector:
    matchLabels: {{- include "penstock.pickers" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "penstock.pickers" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      # Replies stream through it.
      terminationGracePeriodSeconds: {{ add .Values.drain.timeoutSeconds 10 }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: picker
          image: {{ quote $picker.image }}
          args:
            - --pool-name={{ include "penstock.name" . }}
            - --pool-namespace={{ .Release.Namespace }}
            - --config-file=/config/picker.yaml
            - --tracing=false
            # Checking a scraper's token would need rights over the whole cluster.
            - --metrics-endpoint-auth=false
            - --enable-pprof=false
            {{- range $picker.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            grpc: {port: 9003, service: inference-extension}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 9003, service: inference-extension}
            failureThreshold: 6
          resources: {{- toYaml $picker.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
{{- end }}
