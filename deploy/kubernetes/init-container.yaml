# An application whose model is fetched once, compiled for its node, before it starts.
# Replace both images. The Secret holds a token with the scope `device`.
apiVersion: v1
kind: Pod
metadata:
  name: with-init-container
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
      args: [sidecar, "minilm:prod", --output, /models, --once]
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
