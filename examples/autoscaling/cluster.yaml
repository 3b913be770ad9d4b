# A Ray cluster that has no workers until a program needs some.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: demo
spec:
  rayVersion: 2.61.0
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 10 # short, so that you can watch the scale-down
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # work runs on workers only
    template:
      spec:
        containers:
          - name: ray-head
            image: rayproject/ray:2.61.0-py311
            resources:
              limits: { cpu: "1", memory: 4Gi }
  workerGroupSpecs:
    - groupName: cpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 5
      template:
        spec:
          containers:
            - name: ray-worker
              image: rayproject/ray:2.61.0-py311
              resources:
                limits: { cpu: "1", memory: 2Gi }
