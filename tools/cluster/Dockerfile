# From the repository's root:
#   docker build -f tools/cluster/Dockerfile -t lockstep .
# For NVIDIA GPUs, add --build-arg 'EXTRA=tensorflow[and-cuda]'.
FROM python:3.11-slim

# The private server of --workers=N.
RUN apt-get update \
  && apt-get install --yes --no-install-recommends redis-server \
  && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/lockstep
COPY LICENSE README.md pyproject.toml setup.py ./
COPY trainer trainer
COPY gin gin
COPY datasets datasets
ARG EXTRA=""
RUN pip install --no-cache-dir . $EXTRA

RUN useradd --uid 1000 --create-home lockstep
USER 1000
ENTRYPOINT ["lockstep"]
