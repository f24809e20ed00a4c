# From the repository's root: docker build -f docker/Dockerfile -t epcache .
FROM python:3.12-slim
COPY pyproject.toml README.md /source/
COPY ep_context /source/ep_context
COPY service /source/service
COPY client /source/client
RUN pip install --no-cache-dir /source && rm -r /source \
    && useradd --system --uid 10001 epcache && install -d -o epcache /data
USER 10001
ENV EPCACHE_DATA_DIR=/data
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["epcache"]
# It starts once the volume has a token: docker run -v epcache:/data epcache token create
CMD ["serve", "--host", "0.0.0.0"]
