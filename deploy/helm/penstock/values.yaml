model:
  # A hub id, or a folder or .tar.gz on a volume.
  id: google/flan-t5-small
  revision: ""

# More flags for the server, such as ["--quantize", "int8"], and more variables, as in a container's `env`.
args: []
env: []

image:
  repository: penstock
  # If empty: the chart's appVersion with GPUs, and that with `-cpu` without.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Not used while `autoscaling` is enabled.
replicas: 2

# NVIDIA GPUs for each replica, which splits the model over them. With 0 it computes on the CPU.
gpus: 0
gpuResource: nvidia.com/gpu

# The server takes its threads from the limit on CPU, and on the CPU sizes its cache from the limit on memory.
# Requests that are left out equal the limits.
resources:
  limits:
    cpu: "2"
    memory: 4Gi

# Each is the name of a Secret that you made and a key in it, or else a `value` for the chart to put in its own.
apiKey:
  existingSecret: ""
  key: api-key
  value: ""
hubToken:
  existingSecret: ""
  key: hub-token
  value: ""

# The volume at /data, which holds the hub's cache. Without a claim each pod downloads for itself.
data:
  existingClaim: ""
  readOnly: false
extraVolumes: []
extraVolumeMounts: []

# How long a pod may take to download and load the model.
startupSeconds: 1800

drain:
  # After SIGTERM a pod still takes requests for this long, while the cluster's proxies stop sending them.
  delaySeconds: 10
  # The time from SIGTERM that running requests have to end. It includes the delay.
  timeoutSeconds: 90

# With no spare GPU for a new pod, use maxSurge: 0 and maxUnavailable: 1.
rollingUpdate:
  maxSurge: 1
  maxUnavailable: 0

disruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  port: 80
  annotations: {}

# "::" in a cluster with IPv6.
listenAddress: 0.0.0.0

# Prometheus Operator's PodMonitor. Without it, the pods have the `prometheus.io` annotations.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # Targets for each replica. Whichever asks for more replicas wins. An empty queue alone would take away the very
  # replicas that keep it empty.
  waitingRequests: 4
  runningRequests: 32
  # A replica is slow to start, so one is given up only after this long.
  scaleDownAfterSeconds: 600
  # With an address, KEDA asks this Prometheus. Without one, a HorizontalPodAutoscaler reads the custom metrics API,
  # as prometheus-adapter serves it.
  keda:
    prometheusAddress: ""

# An HTTPRoute from these Gateways, such as [{name: inference-gateway}].
route:
  parentRefs: []
  hostnames: []

# The Gateway API Inference Extension. Its picker chooses a replica by its queue, its cache and the prompt's prefix.
inferencePool:
  enabled: false
  # The paths that `route` sends through the pool. The picker reads OpenAI's bodies, so the rest go to the Service.
  paths: [/v1/chat/completions, /v1/completions]
  picker:
    image: registry.k8s.io/gateway-api-inference-extension/epp:v1.5.0
    args: []
    # While the picker is down, FailOpen lets the gateway choose a replica, and FailClose refuses.
    failureMode: FailOpen
    resources:
      requests:
        cpu: 500m
        memory: 512Mi
      limits:
        memory: 2Gi

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
securityContext:
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]

serviceAccountName: ""
runtimeClassName: ""
priorityClassName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
