# A build farm's step: compile /workspace/minilm.onnx for two targets and two lengths, into a model package.
# Replace the image and the claim. The Secret holds a token with the scope `compile`.
apiVersion: v1
kind: ConfigMap
metadata:
  name: build-models
data:
  matrix.toml: |
    model = "/workspace/minilm.onnx"
    targets = ["openvino-cpu-avx2", "qnn-htp-v73"]
    dims = { batch_size = 1 }

    [builds.short]
    dims = { sequence_length = 32 }

    [builds.long]
    dims = { sequence_length = 128 }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: build-models
spec:
  # A second attempt joins the first one's compiles, or finds them cached.
  backoffLimit: 2
  activeDeadlineSeconds: 14400
  ttlSecondsAfterFinished: 86400
  template:
    spec:
      restartPolicy: Never
      # A Service named epcache would otherwise set EPCACHE_PORT to tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: epcache
          image: registry.invalid/epcache:0.2.0
          args: [matrix, /config/matrix.toml, --output, /workspace/out, --package, --json]
          env:
            - {name: EPCACHE_SERVER, value: "http://epcache:8000"}
            - name: EPCACHE_TOKEN
              valueFrom:
                secretKeyRef: {name: epcache-token, key: token}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: workspace, mountPath: /workspace}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: build-models}}
        - {name: workspace, persistentVolumeClaim: {claimName: workspace}}
        - {name: data, emptyDir: {}}
