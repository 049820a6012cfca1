# The trainer and the server in a container each. They share a folder for the sync's socket, and a loopback interface.
x-role: &role
  build:
    context: ../..
    dockerfile: examples/docker/Dockerfile
  init: true
  devices: [/dev/dri]
  shm_size: 8g # For vLLM and data loaders. The weight sync does not use /dev/shm.
  volumes:
    - /dev/dri/by-path:/dev/dri/by-path:ro
    - models:/root/.cache/huggingface
    - sync:/run/crosscard
  environment:
    CROSSCARD_ADDRESS: /run/crosscard/sync

services:
  server:
    <<: *role
    command: >-
      crosscard run --sync
      --server "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 512" --server-cards 1
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health', timeout=5)"]
      interval: 5s
      start_period: 30m

  trainer:
    <<: *role
    network_mode: service:server
    depends_on:
      server:
        condition: service_healthy
    command: >-
      crosscard run --server-url http://127.0.0.1:8000
      --trainer "python3 examples/grpo.py" --trainer-cards 0

volumes:
  models:
  sync:
