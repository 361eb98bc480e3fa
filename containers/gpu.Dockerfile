# The GPU image. From the root of the checkout: docker build -f containers/gpu.Dockerfile .
# The "base" flavour has no NCCL or cuDNN: torch's wheels bring the only copies.
ARG BASE_IMAGE=nvcr.io/nvidia/cuda:13.0.3-base-ubuntu24.04
FROM ${BASE_IMAGE}

# apt needs root, and jobs write to volumes that root owns.
# hadolint ignore=DL3002
USER 0
# A base may name a shell that changes the PATH.
SHELL ["/bin/sh", "-c"]
ENV PATH=/opt/batchgang-env/bin:/opt/amazon/efa/bin:${PATH}:/usr/local/cuda/bin
# A base may keep its torch in the system's Python, and a job may install packages as it starts.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore
COPY containers/scripts /opt/batchgang-scripts

# 1 keeps the base's Python and torch.
ARG KEEP_TORCH=0
RUN sh /opt/batchgang-scripts/install_python.sh && \
    sh /opt/batchgang-scripts/install_compilers.sh

ARG EFA_URL=https://efa-installer.amazonaws.com/aws-efa-installer-1.51.0.tar.gz
ARG EFA_SHA256=83993044fa4df3dc2f8b5c2f7051d61b9689441be023a2c92ea51d3f53f2465c
RUN sh /opt/batchgang-scripts/install_efa.sh "${EFA_URL}" "${EFA_SHA256}"

# A layer of its own, so that a node pulls the two largest side by side.
# hadolint ignore=DL3059
RUN sh /opt/batchgang-scripts/install_torch.sh

# 1 adds nvcc, for requirements and jobs that compile CUDA code.
ARG NVCC=0
RUN sh /opt/batchgang-scripts/install_nvcc.sh

COPY containers/extras /opt/batchgang-extras
RUN sh /opt/batchgang-scripts/install_extras.sh /opt/batchgang-extras && \
    sh /opt/batchgang-scripts/install_helpers.sh boto3 awscrt nvidia-ml-py uv && \
    python /opt/batchgang-scripts/link_libraries.py /opt/batchgang-env/cuda && \
    echo /opt/batchgang-env/cuda >/etc/ld.so.conf.d/000_batchgang.conf && \
    ldconfig

# Ahead of any libfabric, NCCL or NCCL plugin that the base has.
ENV LD_LIBRARY_PATH=/opt/amazon/efa/lib:/opt/amazon/ofi-nccl/lib:/opt/batchgang-env/cuda${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}}
# Replaces a base's choice of plugin.
ENV NCCL_NET_PLUGIN=ofi
# A base's choice would be the dead-end ecs-eth0 on Batch. When these are empty, the runtime picks.
ENV NCCL_SOCKET_IFNAME="" GLOO_SOCKET_IFNAME=""
# Without "compute", the NVIDIA runtime leaves the driver's libcuda out of the container.
ENV NVIDIA_DRIVER_CAPABILITIES=${NVIDIA_DRIVER_CAPABILITIES:-compute,utility}
# Batch cannot override an entry point.
ENTRYPOINT []
CMD ["batchgang-node", "--help"]

COPY runtime/batchgang_runtime /opt/batchgang/batchgang_runtime
RUN sh /opt/batchgang-scripts/install_runtime.sh && \
    python /opt/batchgang-scripts/self_test.py
