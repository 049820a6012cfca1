# From the repository's root: docker build -f examples/docker/Dockerfile -t crosscard .
# BASE is any image whose torch and vLLM work on your cards. Neither is replaced.
ARG BASE=vllm/vllm-openai-xpu:latest
FROM ${BASE}

COPY pyproject.toml README.md LICENSE /opt/crosscard/
COPY src /opt/crosscard/src
RUN python3 -m pip install --no-cache-dir /opt/crosscard "trl>=1.11"

WORKDIR /workspace
COPY examples/grpo.py examples/
ENTRYPOINT []
CMD ["crosscard", "doctor"]
