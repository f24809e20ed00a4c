# From the repository's root: docker build -f docker/Dockerfile -t epcache .
# The base is Debian 12, Ubuntu 22.04 or newer, for x86-64, with a python3 of 3.11 or newer that has venv.
ARG BASE=docker.io/library/python:3.12-slim
# With true, Qualcomm's compiler is added, under Qualcomm's licence.
ARG QNN=false
# With true, Wine and the compiler for Intel's NPUs are added, as the toolchain intel-npu.
ARG INTEL_NPU=false

FROM ${BASE} AS build
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir --disable-pip-version-check 'uv>=0.13,<0.14'
# Bytecode now, since a read-only root would compile every import at every start.
ENV UV_PROJECT_ENVIRONMENT=/opt/epcache UV_PYTHON=python3 UV_PYTHON_DOWNLOADS=never UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /source
COPY pyproject.toml uv.lock ./
ARG QNN
RUN case "$QNN" in true) extra=--extra=qnn ;; false) extra= ;; *) echo "QNN is true or false" >&2; exit 1 ;; esac \
    && /opt/uv/bin/uv sync --frozen --no-dev --no-install-workspace $extra
COPY LICENSE README.md hatch_build.py ./
COPY epcache_base epcache_base
COPY ep_context ep_context
COPY client client
COPY service service
RUN /opt/uv/bin/uv sync --frozen --no-dev --no-editable --inexact
COPY docker/intel-npu.sh ./
ARG INTEL_NPU
RUN case "$INTEL_NPU" in true) sh intel-npu.sh /opt/epcache ;; false) ;; *) echo "INTEL_NPU is true or false" >&2; exit 1 ;; esac
COPY docker/health.py /opt/epcache/bin/epcache-health
COPY docker/lock.sh /opt/epcache/bin/epcache-lock
RUN chmod 755 /opt/epcache/bin/epcache-health /opt/epcache/bin/epcache-lock && chmod -R a+rX /opt/epcache
# The openvino wheel and the plugin's hold the same 150 MB of libraries.
RUN hardlink --ignore-time --ignore-mode --minimum-size 1M /opt/epcache

FROM ${BASE}
LABEL org.opencontainers.image.title=epcache
ARG QNN
ARG INTEL_NPU
# QNN's wheel does not bring libatomic1, and compiles nothing without it.
RUN packages=; \
    if [ "$QNN" = true ]; then packages=libatomic1; fi; \
    if [ "$INTEL_NPU" = true ]; then packages="$packages wine64"; fi; \
    if [ -n "$packages" ]; then \
        apt-get update -qq && apt-get install -qq --no-install-recommends $packages \
        && rm -rf /var/lib/apt/lists/* /var/cache/apt/*; \
    fi
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /data --shell /usr/sbin/nologin epcache \
    && install -d -o epcache -g epcache /data \
    && ln -s /opt/epcache/bin/epcache /usr/local/bin/epcache
COPY --from=build /opt/epcache /opt/epcache
ENV PATH=/opt/epcache/bin:$PATH
# Everything that is written goes to the one volume.
ENV EPCACHE_DATA_DIR=/data TMPDIR=/data XDG_CACHE_HOME=/data/cache
ENV ORT_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1 HF_HUB_DISABLE_TELEMETRY=1
USER 10001
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=15s --start-period=120s CMD ["epcache-health"]
# It needs no init: it handles SIGTERM and reaps its children.
ENTRYPOINT ["epcache"]
# It starts once the volume has a token: docker run -v epcache:/data epcache token create
CMD ["serve", "--host", "0.0.0.0"]
