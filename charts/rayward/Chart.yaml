apiVersion: v2
name: rayward
description: A Kubernetes operator for Ray, with the autoscaler built in
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
keywords: [ray, operator, autoscaling]
