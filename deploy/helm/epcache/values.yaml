image:
  # Required. No image is published: build docker/Dockerfile and push it to a registry of yours.
  repository: ""
  # By default the chart's appVersion. A digest wins over it.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# single: one pod that serves and compiles, on SQLite and one volume.
# fleet: API pods and pools of workers, on a PostgreSQL and an object store of yours.
mode: single

# For every pod, by the names in docs/reference/server.md. They go in a ConfigMap, so a hook's secret must be { env } or { file }.
# Pods start only on nodes with Landlock, unless this has sandbox: "off".
settings: {}

single:
  jobs: 2
  # Any filesystem with hard links and file locks, such as ext4 or XFS on a block device. Uninstalling keeps it.
  volume:
    size: 100Gi
    storageClass: ""
    existingClaim: ""

fleet:
  replicas: 2
  database:
    # A Secret that holds postgresql://USER:PASSWORD@HOST/DATABASE.
    secretName: ""
    key: url
  store:
    url: ""
    region: ""
    endpoint: ""
    # A Secret of variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
    # Or set settings.instance_credentials, and give the pods a serviceAccountName.
    secretName: ""
  # A pool takes any key of `worker`, which then replaces that key whole.
  pools:
    - name: cpu
      targets: ["openvino-cpu-*"]

# The serving pods. In single mode they compile too.
api:
  # Seconds that requests and jobs get after SIGTERM. The pod's grace period follows from it.
  shutdownTimeout: 25
  # Fleet only: the most that uploads in hand may take on the node's disk.
  scratchSize: 64Gi
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 8Gi}
  settings: {}
  # Hooks' secrets go here, where no worker sees them.
  env: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The defaults of every pool.
worker:
  replicas: 1
  jobs: 2
  shutdownTimeout: 300
  scratchSize: 64Gi
  # Jobs get 3/4 of the memory limit.
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 8Gi}
  # Keys of `image` that differ, as for a pool that has QNN.
  image: {}
  settings: {}
  env: []
  volumes: []
  volumeMounts: []
  serviceAccountName: ""
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# The API and the console at https://HOST/.
ingress:
  enabled: false
  className: ""
  host: ""
  tls:
    # Without TLS, tokens and weights are sent in the clear. Turn it off only if it ends elsewhere.
    enabled: true
    secretName: ""
  # The controller's pods, which the network policy then lets in too. For example:
  # [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress-nginx}}}]
  from: []
  # These are ingress-nginx's. Another controller needs the same: no limit on a body, no buffering, and long waits.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "86400"

# Where the cluster assigns ids itself, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  # Otherwise every start would touch every blob.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

networkPolicy:
  enabled: true
  # Who may call the API: by default, the pods of its namespace. Nobody may call a worker.
  from:
    - podSelector: {}
  # Rules for every pod, beside DNS. A fleet needs one for its database and one for its store.
  egress: []
  # Further rules for the API pods, such as for the hooks' registries.
  apiEgress: []
