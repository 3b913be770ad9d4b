{{- /* Helm never upgrades the crds/ directory, and deletes templated CRDs with all their objects, so a Job applies them. */}}
{{- if and .Values.crds.install (not .Values.dryRun) }}
{{- $name := printf "%s-crds" (include "rayward.name" .) }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "rayward.metadata" (list . $name) | nindent 2 }}
  annotations: {{- toYaml $hook | nindent 4 }}
{{- include "rayward.roleAndBinding" (dict "root" . "name" (printf "%s-crds" (include "rayward.clusterScopedName" .)) "account" $name "annotations" $hook "rules" (include "rayward.rules" (list . "installer"))) }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "rayward.metadata" (list . $name) | nindent 2 }}
  annotations: {{- merge (dict "helm.sh/hook-weight" "1") $hook | toYaml | nindent 4 }}
spec:
  backoffLimit: 3
  template:
    metadata:
      {{- /* A service mesh sidecar would prevent the Job from completing. */}}
      labels: {{- merge (dict "sidecar.istio.io/inject" "false") (.Values.labels | default dict) | toYaml | nindent 8 }}
      annotations:
        linkerd.io/inject: disabled
    spec:
      serviceAccountName: {{ $name }}
      restartPolicy: Never
      {{- include "rayward.commonPodSpec" . | nindent 6 }}
      containers:
        - {{- include "rayward.container" . | nindent 10 }}
          args: [crds, --apply]
{{- end }}
