model: {id: /models/checkpoint}
gpus: 2
args: [--dtype, bfloat16, --max-batch-total-tokens, 1000000]
env: [{name: JSON_OUTPUT, value: "false"}]
image: {repository: registry.example.com/penstock, pullSecrets: [{name: registry}]}
resources: {limits: {cpu: "8", memory: 32Gi}}
apiKey: {existingSecret: keys}
hubToken: {existingSecret: keys}
data: {existingClaim: hub, readOnly: true}
extraVolumes: [{name: models, persistentVolumeClaim: {claimName: models}}]
extraVolumeMounts: [{name: models, mountPath: /models, readOnly: true}]
rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
disruptionBudget: {maxUnavailable: 25%}
autoscaling: {enabled: true, waitingRequests: 0.5}
service: {type: LoadBalancer, annotations: {example.com/internal: "true"}}
runtimeClassName: nvidia
podAnnotations: {example.com/team: translation}
podLabels: {team: translation}
nodeSelector: {nvidia.com/gpu.present: "true"}
tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
