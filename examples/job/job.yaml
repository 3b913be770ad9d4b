# Creates a cluster, runs one program on it, and deletes the cluster.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: squares
spec:
  entrypoint: |
    python - <<'PROGRAM'
    import os, ray

    @ray.remote
    def square(number):
        return number * number

    numbers = range(int(os.environ["COUNT"]))
    print("The sum of the squares is", sum(ray.get([square.remote(n) for n in numbers])))
    PROGRAM
  runtimeEnvYAML: |
    env_vars:
      COUNT: "10"
  shutdownAfterJobFinishes: true
  activeDeadlineSeconds: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # tasks run on workers only
      template:
        spec:
          containers:
            - name: ray-head
              image: rayproject/ray:2.61.0-py311
              resources:
                limits: { cpu: "1", memory: 4Gi }
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        template:
          spec:
            containers:
              - name: ray-worker
                image: rayproject/ray:2.61.0-py311
                resources:
                  limits: { cpu: "1", memory: 2Gi }
