# From the top of the checkout:
#   docker build -f docker/Dockerfile -t regrow .                          (CPU)
#   docker build -f docker/Dockerfile -t regrow --build-arg DEVICE=cuda .
#   mkdir -p out && docker run --rm --user "$(id -u):$(id -g)" -v "$PWD/out:/out" regrow
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# PyPI's torch is the CUDA build. The much smaller CPU build comes from PyTorch's own index.
ARG DEVICE=cpu
ARG CPU_INDEX=https://download.pytorch.org/whl/cpu
COPY . /tmp/regrow
RUN python3 -m venv /opt/regrow \
 && export PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/tmp/regrow/docker/constraints.txt \
 && case "$DEVICE" in \
      cpu) /opt/regrow/bin/pip install --no-deps --index-url "$CPU_INDEX" torch torchvision ;; \
      cuda) ;; \
      *) echo "DEVICE must be cpu or cuda" >&2; exit 1 ;; \
    esac \
 && /opt/regrow/bin/pip install "/tmp/regrow[joblib]" \
 && rm -r /tmp/regrow \
 && useradd --uid 1000 regrow \
 && install -d -o regrow /out

# Data, compiled kernels and results all go to the mounted folder, whichever user runs the image.
ENV PATH=/opt/regrow/bin:$PATH HOME=/out USER=regrow
USER regrow
WORKDIR /out
CMD ["regrow-figures", "scale=quick", "hydra/launcher=joblib"]
