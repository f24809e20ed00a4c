# An application that starts once its model is in place, compiled for its node. The sidecar then follows the alias.
# Replace both images. The Secret holds a token with the scope `device`. It needs Kubernetes 1.29.
apiVersion: v1
kind: Pod
metadata:
  name: with-sidecar
spec:
  # A Service named epcache would otherwise set EPCACHE_PORT to tcp://...
  enableServiceLinks: false
  automountServiceAccountToken: false
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  initContainers:
    - name: epcache
      image: registry.invalid/epcache:0.2.0
      restartPolicy: Always
      # The kubelet probes the pod's address, not loopback.
      args: [sidecar, "minilm:prod", --output, /models, --host, 0.0.0.0, --port, "8001"]
      env:
        - {name: EPCACHE_SERVER, value: "http://epcache:8000"}
        - name: EPCACHE_TOKEN
          valueFrom:
            secretKeyRef: {name: epcache-device-token, key: token}
      resources:
        requests: {cpu: 50m, memory: 128Mi}
        limits: {memory: 512Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      ports:
        - {name: status, containerPort: 8001}
      # The first pod on a new kind of node waits for a compile: up to an hour.
      startupProbe:
        httpGet: {path: /readyz, port: status}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 1800
      readinessProbe:
        httpGet: {path: /readyz, port: status}
        timeoutSeconds: 10
      volumeMounts:
        - {name: models, mountPath: /models}
        - {name: data, mountPath: /data}
  containers:
    - name: application
      image: registry.invalid/your-application
      env:
        # epcache.json, beside it, names the provider and its options.
        - {name: MODEL, value: /models/minilm/model.onnx}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        # The whole folder: a subPath would not follow the link when it moves.
        - {name: models, mountPath: /models, readOnly: true}
  volumes:
    - {name: models, emptyDir: {}}
    - {name: data, emptyDir: {}}
