# From the repository's root: docker build -f examples/docker/Dockerfile -t crosscard .
# BASE is any image whose torch and vLLM work on your cards. Neither is replaced. docs/docker.md lists Intel's.
ARG BASE=vllm/vllm-openai-xpu:latest
FROM ${BASE}
# docs/compatibility.md says which TRL fits which vLLM.
ARG TRL="trl>=1.11"

COPY pyproject.toml README.md LICENSE /opt/crosscard/
COPY src /opt/crosscard/src
# Intel's 0.21 images remove torch's oneccl wheel, and link in a build that knows their cards. pip would put it back
# for any package that needs torch, so those go in without their requirements. vLLM has brought all but datasets.
RUN python3 -m pip install --no-cache-dir /opt/crosscard "datasets>=4.7" \
 && python3 -m pip install --no-cache-dir --no-deps "${TRL}" "accelerate>=1.12" peft

# Those images also name their oneCCL in root's .bashrc, which only an interactive shell reads.
COPY examples/docker/entrypoint.sh /opt/crosscard/
RUN grep -s '^source /opt/intel/oneapi/' /root/.bashrc >/opt/crosscard/oneapi.sh || true

WORKDIR /workspace
COPY examples/grpo.py examples/
ENTRYPOINT ["bash", "/opt/crosscard/entrypoint.sh"]
CMD ["crosscard", "doctor"]
