# One image for the head and both groups, from the checkout's top folder:
#     docker build --file cluster/kuberay/Dockerfile --tag REGISTRY/headrace:TAG .
# Torch's wheels bring CUDA with them. The node gives the driver, which GKE mounts in /usr/local/nvidia.
FROM python:3.11-slim
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# KubeRay's probes call wget. The compiler builds Headrace's kernel.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev wget && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/headrace
COPY README.md constraints.txt hatch_build.py pyproject.toml ./
COPY app app
COPY conf conf
COPY headrace headrace
COPY pipelines pipelines
COPY train train
RUN pip install --no-cache-dir --constraint constraints.txt '.[cluster,text]'

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
