{{- $name := include "rayward.name" . }}
{{- $labels := include "rayward.labels" . | fromYaml }}
{{- with .Values.metrics.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (dict) (.additionalLabels | default dict) $labels | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: [{{ $.Release.Namespace | quote }}]
  selector:
    matchLabels: {{- include "rayward.selectorLabels" $ | nindent 6 }}
  endpoints:
    - { port: http, path: /metrics, interval: {{ .interval }}, honorLabels: {{ .honorLabels }} }
{{- end }}
{{- end }}
{{- with .Values.metrics.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (dict) (.additionalLabels | default dict) $labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.metrics.grafanaDashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ .namespace | default $.Release.Namespace | quote }}
  labels: {{- merge (dict) (.labels | default dict) $labels | toYaml | nindent 4 }}
data:
  rayward.json: | {{- $.Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
{{- end }}
