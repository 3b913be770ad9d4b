apiVersion: rayward.io/v1alpha1
kind: RayPolicy
metadata:
  name: on-demand-first
spec:
  scaleDown:
    order:
    - policy: Plugin
      values: [on-demand-first]
