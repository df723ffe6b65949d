apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "volready.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "volready.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "volready.name" . }}
  labels: {{- include "volready.labels" . | nindent 4 }}
rules:
  # A pod's fsGroupChangePolicy. Most drivers do not pass the pod's name, so it is found in the node's list.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Access modes, the storage class and a claim's annotations.
  - apiGroups: [""]
    resources: [persistentvolumes, persistentvolumeclaims]
    verbs: [get]
  # fsGroupPolicy.
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [get]
    resourceNames:
      {{- range (include "volready.config" . | fromYaml).csi }}
      - {{ .driver | quote }}
      {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "volready.name" . }}
  labels: {{- include "volready.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "volready.name" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "volready.name" . }}
    namespace: {{ .Release.Namespace | quote }}
