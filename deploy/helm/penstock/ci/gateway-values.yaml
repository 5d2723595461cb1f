model: {id: google-t5/t5-small, revision: main}
apiKey: {value: 'a "key": #1'}
hubToken: {value: hf_example}
podMonitor: {enabled: true, labels: {release: prometheus}}
autoscaling: {enabled: true, keda: {prometheusAddress: "http://prometheus.example.com:9090"}}
route: {parentRefs: [{name: inference-gateway}], hostnames: [models.example.com]}
inferencePool: {enabled: true}
