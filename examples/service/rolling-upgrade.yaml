# Upgrades the RayServices of this namespace within the workers that they already have, a quarter at a time.
apiVersion: rayward.io/v1alpha1
kind: RayPolicy
metadata:
  name: rolling-upgrade
spec:
  serviceUpgrade:
    maxSurge: 0 # only the second head is additional
    maxUnavailable: 25% # or a number of worker replicas; 100% allows an outage
