# An application whose model is mounted straight from epcache, as an image volume. That needs Kubernetes 1.33 with the
# feature ImageVolume, and epcache at the root of an HTTPS address that the nodes can reach.
# Replace the address, the target and the image, and make the Secret from a token with the scope `device`:
#   kubectl create secret docker-registry epcache-pull --docker-server=epcache.invalid \
#     --docker-username=any --docker-password="$DEVICE_TOKEN"
apiVersion: v1
kind: Pod
metadata:
  name: with-image-volume
spec:
  automountServiceAccountToken: false
  imagePullSecrets:
    - {name: epcache-pull}
  securityContext:
    runAsNonRoot: true
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: application
      image: registry.invalid/your-application
      env:
        # model.epcache.json, beside it, names the provider and its options.
        - {name: MODEL, value: /model/model.onnx}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: model, mountPath: /model, readOnly: true}
  volumes:
    - name: model
      image:
        # A blob suits only its target's hardware, so keep the pod on such nodes.
        reference: epcache.invalid/minilm:prod--openvino-cpu-avx2--image
        # So that each start follows the alias, and never mounts a copy that has been disproved since.
        pullPolicy: Always
