# The image of rayservice.yaml, for the head and the workers alike. Build it in a clone or an unpacked sdist:
#   docker build -f serve_configs/kuberay/Dockerfile -t kvgrid:0.2.0 .
# It has not been run.
FROM python:3.11-slim

# Triton compiles its launchers at run time, KubeRay's probes may call wget, and RDMA needs the verbs providers.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ ibverbs-providers librdmacm1 wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY cache cache
COPY router router
COPY platform platform
COPY serve_configs serve_configs
# Without bytecode, every new pod would compile vLLM's modules again.
RUN pip install --no-cache-dir "$(grep '^uv==' constraints.txt)" \
    && uv pip install --system --no-cache --compile-bytecode --constraints constraints.txt '.[rdma]'

RUN useradd --create-home --uid 1000 kvgrid
USER 1000
WORKDIR /home/kvgrid
# The container runtime then mounts NVML, through which kvgrid counts GPUs, as well as the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts them here instead, and leaves it to the image to look there.
ENV PATH=$PATH:/usr/local/nvidia/bin
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64
