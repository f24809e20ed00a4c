apiVersion: v2
name: epcache
description: Compile ONNX models into proven, cached EPContext models.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
