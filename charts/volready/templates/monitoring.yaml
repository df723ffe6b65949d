{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "volready.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "volready.labels" . | fromYaml) .Values.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "volready.selector" . | nindent 6 }}
  # The alert rules expect the job to be "volready", and name the instance.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.podMonitor.interval }}
      # A volume's `namespace` and `pod` are those of its user, not those of the daemon.
      honorLabels: true
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "volready.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "volready.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "alerts.yaml" | required "the chart's alerts.yaml is a link to monitoring/alerts.yaml, and is missing" | nindent 2 }}
{{- end }}
