# The targets are router, cpu and cuda. From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t transom:0.2.0-cpu .

# Any Debian or Ubuntu with Python 3.11 or newer and its venv module will do; cuda also needs its headers.
ARG BASE_IMAGE=python:3.11.13-slim-bookworm

FROM ${BASE_IMAGE} AS base
RUN python3 -m venv /opt/transom \
    && useradd --uid 10001 --no-create-home --home-dir /tmp transom \
    && install -d -o transom /cache
ENV PATH=/opt/transom/bin:$PATH HOME=/tmp XDG_CACHE_HOME=/cache HF_HUB_DISABLE_PROGRESS_BARS=1 \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 TRANSOM_HOST=0.0.0.0 TRANSOM_LOG_FORMAT=json
COPY constraints.txt pyproject.toml docker/requirements.py /opt/transom/build/
EXPOSE 8000
ENTRYPOINT ["transom"]

FROM base AS wheel
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheel /source

# Every image needs the router's packages, so they share this layer.
FROM base AS common
RUN cd /opt/transom/build && pip install -c constraints.txt $(python requirements.py router)

FROM common AS router
COPY --from=wheel /wheel /opt/transom/build/
RUN pip install --no-deps /opt/transom/build/*.whl
USER 10001

# Kernels are compiled at start-up, for the machine that they run on, and kept under /cache/transom.
FROM common AS worker
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        gcc libc6-dev ibverbs-providers librdmacm1 libnuma1 libcurl4 libseccomp2 \
    && rm -r /var/lib/apt/lists/*
ENV UCX_TCP_PORT_RANGE=20000-20999

FROM worker AS cpu
# How pip finds a PyTorch without CUDA. Set it to nothing if the base image's own pip settings do.
ARG CPU_TORCH="--extra-index-url https://download.pytorch.org/whl/cpu"
RUN cd /opt/transom/build && pip install -c constraints.txt $CPU_TORCH $(python requirements.py cpu)
COPY --from=wheel /wheel /opt/transom/build/
RUN pip install --no-deps /opt/transom/build/*.whl
USER 10001

# PyTorch's wheels bring CUDA's libraries, and NVIDIA's container runtime the driver.
FROM worker AS cuda
# GKE mounts the driver under /usr/local/nvidia, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PATH=$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
RUN cd /opt/transom/build && pip install -c constraints.txt $(python requirements.py cuda)
COPY --from=wheel /wheel /opt/transom/build/
RUN pip install --no-deps /opt/transom/build/*.whl
USER 10001
