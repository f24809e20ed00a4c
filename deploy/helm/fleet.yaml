# An example of a fleet's values. Replace the names, the addresses and the labels with yours.
mode: fleet

settings:
  aliases: {openvino-cpu: openvino-cpu-avx2}
  max_store_size: 500GiB

fleet:
  database:
    secretName: epcache-database
  store:
    url: s3://epcache/production
    region: us-east-1
    endpoint: http://s3.storage.svc:8333
    secretName: epcache-store
  pools:
    - name: openvino
      targets: ["openvino-cpu-*"]
      replicas: 2
      # A worker builds the instruction sets at or below its node's. This label is Node Feature Discovery's.
      nodeSelector: {feature.node.kubernetes.io/cpu-cpuid.AVX512F: "true"}
    - name: qnn
      targets: ["qnn-*"]
      jobs: 1
      image: {tag: 0.2.0-qnn}
      resources:
        requests: {cpu: "2", memory: 16Gi}
        limits: {memory: 16Gi}

networkPolicy:
  egress:
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: storage}
      ports: [{port: 5432}, {port: 8333}]
