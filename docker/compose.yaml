# A fleet on one machine. docs/guides/deployment.md has the commands.
name: epcache

x-epcache: &epcache
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      QNN: ${QNN:-false}
      INTEL_NPU: ${INTEL_NPU:-false}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  networks: [backend]
  environment:
    EPCACHE_DATABASE_URL: postgresql://epcache@postgres:5432/epcache
    # Apart from the URL, where some characters would need escaping.
    PGPASSWORD: &password ${POSTGRES_PASSWORD:?set it in docker/.env to a long random text}
    # Nothing starts on a host without Landlock, unless this is off.
    EPCACHE_SANDBOX: ${SANDBOX:-auto}
    EPCACHE_STORE_URL: s3://epcache/store
    AWS_ENDPOINT_URL: http://s3:8333
    AWS_REGION: us-east-1
    AWS_ACCESS_KEY_ID: epcache
    AWS_SECRET_ACCESS_KEY: &key ${S3_SECRET_KEY:?set it in docker/.env to a long random text}

x-service: &service
  restart: unless-stopped
  # Running jobs get shutdown_timeout, 25 s, and must then be handed back. Docker's default is 10 s.
  stop_grace_period: 40s
  depends_on:
    bucket: {condition: service_completed_successfully}
    lock: {condition: service_completed_successfully}

services:
  api:
    <<: [*epcache, *service]
    command: [serve, --host, 0.0.0.0, --jobs, "0"]
    # There is no TLS, so only this machine is let in unless PUBLISH says otherwise.
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    networks: [backend, default]

  worker:
    <<: [*epcache, *service]
    command: [worker, --jobs, "2"]
    deploy:
      replicas: ${WORKERS:-2}
      resources:
        limits:
          memory: ${WORKER_MEMORY:-8g}

  lock:
    <<: *epcache
    entrypoint: [epcache-lock]
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  bucket:
    <<: *epcache
    entrypoint:
      - python3
      - -c
      - |
        import os, sys, time
        import botocore.session
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        config = Config(retries={"max_attempts": 0}, request_checksum_calculation="when_required")
        s3 = botocore.session.get_session().create_client("s3", os.environ["AWS_REGION"], config=config)
        for _ in range(240):
            try:
                if "epcache" not in [each["Name"] for each in s3.list_buckets()["Buckets"]]:
                    s3.create_bucket(Bucket="epcache")
                # SeaweedFS answers before it can store anything.
                s3.put_object(Bucket="epcache", Key="ready", Body=bytes(100_000))
                sys.exit()
            except (BotoCoreError, ClientError) as error:
                problem = str(error)
                time.sleep(0.5)
        sys.exit(problem)
    healthcheck: {disable: true}
    depends_on: [s3]

  postgres:
    image: docker.io/library/postgres:17
    restart: unless-stopped
    networks: [backend]
    environment:
      POSTGRES_USER: epcache
      POSTGRES_DB: epcache
      POSTGRES_PASSWORD: *password
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that runs during the first set-up has only a socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, epcache]
      interval: 5s
      retries: 24

  s3:
    image: docker.io/chrislusf/seaweedfs:4.18
    restart: unless-stopped
    networks: [backend]
    command:
      - server
      - -dir=/data
      # Its master, volume server and filer ask for no credentials, so they stay on loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
    environment:
      AWS_ACCESS_KEY_ID: epcache
      AWS_SECRET_ACCESS_KEY: *key
    volumes: ["s3:/data"]

networks:
  # No way out for the workers, which run users' models, or for the stores.
  backend: {internal: true}

volumes:
  postgres:
  s3:
