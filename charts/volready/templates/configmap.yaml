apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "volready.configMap" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "volready.labels" . | nindent 4 }}
immutable: true
data:
  config.yaml: |
    {{- include "volready.config" . | nindent 4 }}
