# Generated from src/rayward/core/*permissions.py by scripts/chart_permissions.py.
defaultGates:
- RayClusterStatusConditions
- RayCronJob
- RayJobDeletionPolicy
- RayMultiHostIndexing
- RayServiceIncrementalUpgrade
permissions:
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ray.io
    resources:
    - rayclusters
    - rayjobs
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ray.io
    resources:
    - rayservices
    verbs:
    - list
    - watch
    - patch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ray.io
    resources:
    - raycronjobs
    verbs:
    - list
    - watch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ray.io
    resources:
    - rayclusters/status
    - rayjobs/status
    - rayservices/status
    - raycronjobs/status
    verbs:
    - patch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ray.io
    resources:
    - rayclusters/finalizers
    - rayjobs/finalizers
    - rayservices/finalizers
    - raycronjobs/finalizers
    verbs:
    - update
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - rayward.io
    resources:
    - raypolicies
    verbs:
    - list
    - watch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - rayward.io
    resources:
    - rayclustertemplates
    verbs:
    - list
    - watch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - rayward.io
    resources:
    - rayclustertemplates/status
    verbs:
    - patch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - rayward.io
    resources:
    - rayclustertemplates/finalizers
    verbs:
    - update
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - pods
    - services
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - pods/portforward
    verbs:
    - get
    - create
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - pods/resize
    verbs:
    - patch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - get
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - serviceaccounts
    verbs:
    - get
    - list
    - watch
    - create
    - patch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - serviceaccounts/token
    verbs:
    - create
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - rbac.authorization.k8s.io
    resources:
    - roles
    - rolebindings
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - batch
    resources:
    - jobs
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - discovery.k8s.io
    resources:
    - endpointslices
    verbs:
    - list
    - watch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - policy
    resources:
    - poddisruptionbudgets
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - networking.k8s.io
    resources:
    - ingresses
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - route.openshift.io
    resources:
    - routes
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - events.k8s.io
    resources:
    - events
    verbs:
    - create
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - events
    verbs:
    - list
    - watch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - resource.k8s.io
    resources:
    - resourceclaims
    - resourceclaimtemplates
    verbs:
    - list
    - watch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - kueue.x-k8s.io
    resources:
    - workloads
    verbs:
    - list
    - watch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - apps
    resources:
    - deployments
    verbs:
    - list
    - watch
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - list
    - watch
    resourceNames:
    - ray-operator-leader
- scope: watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - configmaps
    verbs:
    - list
    resourceNames:
    - kuberay-operator-config
- scope: watched
  needs: RayClusterNetworkPolicy
  rule:
    apiGroups:
    - networking.k8s.io
    resources:
    - networkpolicies
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: GCSFaultToleranceEmbeddedStorage
  rule:
    apiGroups:
    - ""
    resources:
    - persistentvolumeclaims
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: RayServiceIncrementalUpgrade
  rule:
    apiGroups:
    - gateway.networking.k8s.io
    resources:
    - gateways
    - httproutes
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: volcano
  rule:
    apiGroups:
    - scheduling.volcano.sh
    resources:
    - podgroups
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: watched
  needs: scheduler-plugins
  rule:
    apiGroups:
    - scheduling.x-k8s.io
    resources:
    - podgroups
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
- scope: cluster
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - nodes
    verbs:
    - list
    - watch
- scope: cluster
  needs: ""
  rule:
    apiGroups:
    - rayward.io
    resources:
    - rayquotas
    verbs:
    - list
    - watch
- scope: cluster
  needs: ""
  rule:
    apiGroups:
    - rayward.io
    resources:
    - rayquotas/status
    verbs:
    - patch
- scope: cluster
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - namespaces
    verbs:
    - list
    - watch
- scope: cluster
  needs: ""
  rule:
    apiGroups:
    - resource.k8s.io
    resources:
    - deviceclasses
    verbs:
    - list
    - watch
- scope: cluster
  needs: ""
  rule:
    apiGroups:
    - authorization.k8s.io
    resources:
    - subjectaccessreviews
    verbs:
    - create
- scope: webhook
  needs: webhook
  rule:
    apiGroups:
    - admissionregistration.k8s.io
    resources:
    - validatingwebhookconfigurations
    verbs:
    - list
    - watch
    - patch
    resourceNames:
    - OWN_NAME
- scope: home
  needs: ""
  rule:
    apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - create
- scope: home
  needs: ""
  rule:
    apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - get
    - patch
    resourceNames:
    - ray-operator-leader
- scope: home
  needs: webhook
  rule:
    apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - create
- scope: home
  needs: webhook
  rule:
    apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - list
    - watch
    - patch
    resourceNames:
    - OWN_NAME
- scope: installer
  needs: ""
  rule:
    apiGroups:
    - apiextensions.k8s.io
    resources:
    - customresourcedefinitions
    verbs:
    - get
    - create
    - patch
    resourceNames:
    - rayclusters.ray.io
    - rayjobs.ray.io
    - rayservices.ray.io
    - raycronjobs.ray.io
    - raypolicies.rayward.io
    - rayclustertemplates.rayward.io
    - rayquotas.rayward.io
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ray.io
    resources:
    - rayclusters
    - rayjobs
    - raycronjobs
    verbs:
    - get
    - list
    - watch
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - rayward.io
    resources:
    - raypolicies
    verbs:
    - list
    - watch
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ray.io
    resources:
    - rayjobs/status
    verbs:
    - patch
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ray.io
    resources:
    - rayjobs
    verbs:
    - patch
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - pods/log
    verbs:
    - get
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - events
    verbs:
    - list
    - watch
- scope: history-cluster
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - nodes
    verbs:
    - list
    - watch
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - pods
    verbs:
    - get
    - list
    - watch
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - pods/portforward
    verbs:
    - get
    - create
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - get
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - serviceaccounts/token
    verbs:
    - create
- scope: history-watched
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - secrets
    verbs:
    - list
    - watch
    - create
    - patch
    - delete
    resourceNames:
    - rayward-history-summaries-key
    - rayward-history-logs-key
- scope: history-cluster
  needs: ""
  rule:
    apiGroups:
    - ""
    resources:
    - namespaces
    verbs:
    - list
    - watch
- scope: history-cluster
  needs: ""
  rule:
    apiGroups:
    - rbac.authorization.k8s.io
    resources:
    - clusterroles
    verbs:
    - get
- scope: history-home
  needs: ""
  rule:
    apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - create
- scope: history-home
  needs: ""
  rule:
    apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - get
    - patch
    resourceNames:
    - rayward-history
