{{- $name := include "rayward.name" . }}
{{- $clusterName := include "rayward.clusterScopedName" . }}
{{- $grant := dict "root" . "account" (include "rayward.serviceAccountName" .) }}
{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "rayward.metadata" (list . $grant.account) | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.rbacEnable }}
{{- include "rayward.roleAndBinding" (merge (dict "name" (printf "%s-own" $name) "namespace" .Release.Namespace "rules" (include "rayward.rules" (list . "home"))) $grant) }}
{{- if include "rayward.isWebhookEnabled" . }}
{{- include "rayward.roleAndBinding" (merge (dict "name" (include "rayward.webhookName" .) "rules" (include "rayward.rules" (list . "webhook"))) $grant) }}
{{- end }}
{{- if not .Values.singleNamespaceInstall }}
{{- include "rayward.roleAndBinding" (merge (dict "name" $clusterName "rules" (include "rayward.rules" (list . "watched" "cluster"))) $grant) }}
{{- else if .Values.crNamespacedRbacEnable }}
{{- range include "rayward.watchedNamespaces" . | splitList "," | uniq }}
{{- include "rayward.roleAndBinding" (merge (dict "name" $name "namespace" . "rules" (include "rayward.rules" (list $ "watched"))) $grant) }}
{{- end }}
{{- end }}
{{- end }}
