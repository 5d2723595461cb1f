# On the CPU:  MODEL_ID=google/flan-t5-small docker compose -f deploy/compose.yaml up
# On GPUs:     the same, with `up penstock-cuda`
name: penstock

x-server: &server
  ports: ["${PUBLISH:-127.0.0.1:8080}:8080"]
  environment:
    MODEL_ID: ${MODEL_ID:-google/flan-t5-small}
    # Not every engine lets a user other than root have port 80.
    PORT: "8080"
    # The server cannot see that its port is published on loopback, where a browser may use no other name.
    ALLOW_HOST: ${ALLOW_HOST:-localhost${PUBLISH:+,*}}
    # These are passed on only if they are set.
    API_KEY:
    CORS_ALLOW_ORIGIN:
    HF_TOKEN:
    NUM_SHARD:
    QUANTIZE:
  volumes:
    - data:/data
    # A model's archive is unpacked here, on disk rather than in memory.
    - /tmp
    # For a model of your own, with MODEL_ID=/model. It must be readable by the user below.
    # - /path/to/checkpoint:/model:ro
  user: "65532:65532"
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # The server gives running requests 90 s, and Docker would kill it after 10.
  stop_grace_period: 100s
  restart: unless-stopped

services:
  penstock:
    <<: *server
    build: {context: .., target: cpu}

  penstock-cuda:
    <<: *server
    profiles: [cuda]
    build: {context: .., target: cuda}
    command: [--device, cuda]
    shm_size: 1g
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  data:
