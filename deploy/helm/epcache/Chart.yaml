apiVersion: v2
name: epcache
description: Compile ONNX models into proven, cached EPContext models.
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.25.0-0"
