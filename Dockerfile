# `docker build .` makes the image for NVIDIA GPUs, which also serves on a CPU. `--target cpu` makes the small one,
# and `--target cuda12` the one for drivers before 580.
# Both bases are Debian's or like it, and the second's C library is no older than the first's.
ARG RUST_IMAGE=docker.io/library/rust:1-bookworm
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim
ARG MICROMAMBA_IMAGE=docker.io/mambaorg/micromamba:2

FROM ${RUST_IMAGE} AS cpu-build
ENV CARGO_HOME=/root/.cargo CARGO_TARGET_DIR=/build
WORKDIR /source
COPY . .
# Both targets keep their compiled dependencies in one cache. It may hold a later build of other sources, and Cargo
# goes by the files' times, so they are touched.
RUN --mount=type=cache,id=penstock-crates,target=/root/.cargo/registry,sharing=locked \
    --mount=type=cache,id=penstock-build,target=/build,sharing=locked \
    find . -type f -exec touch {} + \
    && cargo build --release --locked && deploy/stage /build/release/penstock /staged

# NVIDIA's parts come before the source, so that they are fetched once. The driver comes from the host.
FROM ${RUST_IMAGE} AS cuda-toolkit
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv
WORKDIR /source
COPY kernels/cuda/toolkit kernels/cuda/toolkit
RUN PIP_NO_CACHE_DIR=1 kernels/cuda/toolkit

FROM cuda-toolkit AS cuda-libraries
RUN target/cuda-*/bin/pip install --no-cache-dir --no-deps --target /wheels \
      nvidia-cublas==13.1.0.3 nvidia-nccl-cu13==2.28.9 \
    && mkdir -p /staged/lib /staged/share/doc \
    && mv /wheels/nvidia/cu13/lib/libcublasLt.so.13 /wheels/nvidia/nccl/lib/libnccl.so.2 /staged/lib/ \
    && mv /wheels/nvidia_cublas-*.dist-info/licenses /staged/share/doc/cublas \
    && mv /wheels/nvidia_nccl_cu13-*.dist-info/licenses /staged/share/doc/nccl \
    && rm -r /wheels

FROM cuda-toolkit AS cuda-build
ENV CARGO_HOME=/root/.cargo CARGO_TARGET_DIR=/build
COPY . .
RUN --mount=type=cache,id=penstock-crates,target=/root/.cargo/registry,sharing=locked \
    --mount=type=cache,id=penstock-build,target=/build,sharing=locked \
    find . -path ./target -prune -o -type f -exec touch {} + \
    && kernels/cuda/build --locked && deploy/stage /build/release/penstock /staged

# CUDA 12's wheels have no nvcc, so that comes from conda-forge.
FROM ${MICROMAMBA_IMAGE} AS micromamba

FROM ${RUST_IMAGE} AS cuda12-libraries
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /python && /python/bin/pip install --no-cache-dir --no-deps --target /wheels \
      nvidia-cublas-cu12==12.6.4.1 nvidia-nccl-cu12==2.26.2 \
    && mkdir -p /staged/lib /staged/share/doc/cublas /staged/share/doc/nccl \
    && mv /wheels/nvidia/cublas/lib/libcublasLt.so.12 /wheels/nvidia/nccl/lib/libnccl.so.2 /staged/lib/ \
    && mv /wheels/nvidia_cublas_cu12-*.dist-info/License.txt /staged/share/doc/cublas/ \
    && mv /wheels/nvidia_nccl_cu12-*.dist-info/License.txt /staged/share/doc/nccl/ \
    && rm -r /wheels

FROM ${RUST_IMAGE} AS cuda12-build
ENV CARGO_HOME=/root/.cargo CARGO_TARGET_DIR=/build PENSTOCK_CUDA=12
WORKDIR /source
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY kernels/cuda/toolkit kernels/cuda/toolkit
RUN kernels/cuda/toolkit 12
COPY . .
RUN --mount=type=cache,id=penstock-crates,target=/root/.cargo/registry,sharing=locked \
    --mount=type=cache,id=penstock-build,target=/build,sharing=locked \
    find . -path ./target -prune -o -type f -exec touch {} + \
    && kernels/cuda/build --locked && deploy/stage /build/release/penstock /staged

FROM ${BASE_IMAGE} AS base
# A new volume takes the mode of /data, so any user can download into it.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libstdc++6 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && install -d -m 1777 /data
LABEL org.opencontainers.image.title="Penstock" \
      org.opencontainers.image.description="A text-generation server for decoder and encoder-decoder models" \
      com.amazonaws.sagemaker.capabilities.accept-bind-to-port="true"
# The port and the volume of TGI's image, so that a compose file for it works unchanged. The binary is given no
# capability for that port: it could then not be run with capabilities dropped, and would ignore LD_LIBRARY_PATH.
ENV PORT=80 HF_HOME=/data
EXPOSE 80
# A published port reaches only a server on the container's own interface. HOSTNAME cannot ask for that here, since
# Docker, Kubernetes and ECS overwrite it, and neither can CMD, which arguments replace.
ENV DEFAULT_ADDRESS=0.0.0.0
# A first start downloads the model. The container is healthy as soon as one check passes.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m --retries=6 CMD ["penstock", "health"]
ENTRYPOINT ["penstock"]
# A base's own command would become the launcher's arguments.
CMD []

FROM base AS cpu
COPY --from=cpu-build /staged/ /usr/local/

FROM base AS gpu
# What NVIDIA's container runtime is to bring in, and where some Kubernetes hosts mount the driver instead.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# On a card newer than the kernels, the driver compiles them and keeps the result. Its usual place is in HOME.
ENV CUDA_CACHE_PATH=/data/.cuda-cache

FROM gpu AS cuda12
COPY --from=cuda12-libraries /staged/ /usr/local/
RUN ldconfig
COPY --from=cuda12-build /staged/ /usr/local/

FROM gpu AS cuda
COPY --from=cuda-libraries /staged/ /usr/local/
RUN ldconfig
COPY --from=cuda-build /staged/ /usr/local/
