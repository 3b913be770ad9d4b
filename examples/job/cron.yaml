# Runs a job every minute on a long-lived cluster, one at a time, and retains the most recent jobs.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: report
spec:
  schedule: "* * * * *"
  timeZone: Europe/Paris
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 45
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 1
  jobTemplate:
    entrypoint: echo "Report of $(date)"
    clusterSelector:
      ray.io/cluster: reports
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: reports
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    template:
      spec:
        containers:
          - name: ray-head
            image: rayproject/ray:2.61.0-py311
            resources:
              limits: { cpu: "1", memory: 4Gi }
