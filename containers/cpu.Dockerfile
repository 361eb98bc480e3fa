# The CPU image. From the root of the checkout: docker build -f containers/cpu.Dockerfile .
ARG BASE_IMAGE=public.ecr.aws/ubuntu/ubuntu:24.04
FROM ${BASE_IMAGE}

# apt needs root, and jobs write to volumes that root owns.
# hadolint ignore=DL3002
USER 0
# A base may name a shell that changes the PATH.
SHELL ["/bin/sh", "-c"]
ENV PATH=/opt/batchgang-env/bin:${PATH}
# A base may keep its torch in the system's Python, and a job may install packages as it starts.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore
COPY containers/scripts /opt/batchgang-scripts

# 1 keeps the base's Python and torch.
ARG KEEP_TORCH=0
RUN sh /opt/batchgang-scripts/install_python.sh

# Where the CPU builds of torch and torchvision are. Empty leaves it to pip's own settings.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
RUN sh /opt/batchgang-scripts/install_torch.sh +cpu

COPY containers/extras /opt/batchgang-extras
RUN sh /opt/batchgang-scripts/install_extras.sh /opt/batchgang-extras && \
    sh /opt/batchgang-scripts/install_helpers.sh boto3 awscrt uv

# A base's choice would be the dead-end ecs-eth0 on Batch. When these are empty, the runtime picks.
ENV NCCL_SOCKET_IFNAME="" GLOO_SOCKET_IFNAME=""
# Batch cannot override an entry point.
ENTRYPOINT []
CMD ["batchgang-node", "--help"]

COPY runtime/batchgang_runtime /opt/batchgang/batchgang_runtime
RUN sh /opt/batchgang-scripts/install_runtime.sh
