# Serves one application from a ConfigMap. Requests go to greeter-serve-svc, port 8000.
apiVersion: v1
kind: ConfigMap
metadata:
  name: greeter-code
data:
  greeter.py: |
    import os

    from ray import serve


    @serve.deployment
    class Greeter:
        def reconfigure(self, config):
            self.greeting = config["greeting"]

        async def __call__(self, request):
            name = request.query_params.get("name", "world")
            return f"{self.greeting}, {name}, from {os.environ['RAY_CLUSTER_NAME']}\n"


    app = Greeter.bind()
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: greeter
spec:
  serveConfigV2: |
    applications:
      - name: greeter
        import_path: greeter:app
        route_prefix: /
        deployments:
          - name: Greeter
            user_config:
              greeting: Hello
            autoscaling_config:
              min_replicas: 1
              max_replicas: 4
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # replicas run on workers only
      template:
        spec:
          containers:
            - name: ray-head
              image: rayproject/ray:2.61.0-py311
              env: &env [{ name: PYTHONPATH, value: /code }]
              volumeMounts: &mounts [{ name: code, mountPath: /code }]
              resources:
                limits: { cpu: "1", memory: 4Gi }
          volumes: &volumes [{ name: code, configMap: { name: greeter-code } }]
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        template:
          spec:
            containers:
              - name: ray-worker
                image: rayproject/ray:2.61.0-py311
                env: *env
                volumeMounts: *mounts
                resources:
                  limits: { cpu: "1", memory: 2Gi }
            volumes: *volumes
