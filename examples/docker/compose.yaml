# The trainer and the server in one container.
services:
  grpo:
    build:
      context: ../..
      dockerfile: examples/docker/Dockerfile
    init: true
    devices: [/dev/dri]
    shm_size: 8g # For vLLM and data loaders. The weight sync does not use /dev/shm.
    volumes:
      - /dev/dri/by-path:/dev/dri/by-path:ro
      - models:/root/.cache/huggingface
    command: >-
      crosscard run
      --server "vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --max-model-len 512" --server-cards 1
      --trainer "python3 examples/grpo.py" --trainer-cards 0

volumes:
  models:
