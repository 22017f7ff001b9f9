# From the repository's root: docker build -f deploy/Dockerfile -t sandbox-coordinator:0.2.0 .
FROM python:3.11-slim AS build
WORKDIR /source
COPY . .
RUN python -m venv /opt/coordinator \
 && /opt/coordinator/bin/pip install --no-cache-dir --constraint constraints.txt '.[kubernetes,proxy,sidecar,spiffe]'

FROM build AS bundle
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && /opt/coordinator/bin/python -P -m coordinator.dev.bundle /bundle

# With --target runtime-bundle: an image volume that brings `coordinator run` to an agent's own image.
FROM scratch AS runtime-bundle
COPY --from=bundle /bundle /

FROM python:3.11-slim
COPY --from=build /opt/coordinator /opt/coordinator
# A volume that is first mounted at /state takes this owner.
RUN useradd --uid 65532 --user-group --no-create-home --shell /usr/sbin/nologin coordinator \
 && install --directory --owner 65532 --group 65532 /state
ENV PATH=/opt/coordinator/bin:$PATH PYTHONUNBUFFERED=1
USER 65532:65532
WORKDIR /state
ENTRYPOINT ["coordinator"]
CMD ["--help"]
