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
  # Access modes, capacities, paths, the storage class and a claim's annotations.
  - apiGroups: [""]
    resources: [persistentvolumes, persistentvolumeclaims]
    verbs: [get]
  {{- if .Values.drivers }}
  # fsGroupPolicy.
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers]
    verbs: [get]
    resourceNames:
      {{- range (include "volready.config" . | fromYaml).csi }}
      - {{ .driver | quote }}
      {{- end }}
  {{- end }}
  {{- with .Values.nri.storageClasses }}
  # Lets `doctor` say what kind of volume a class makes.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
    resourceNames: {{ toJson . }}
  {{- end }}
  {{- if .Values.startupTaint }}
  # taint-policy.yaml narrows this.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- if include "volready.onOpenShift" . }}
  # No other of OpenShift's SCCs admits host paths together with these capabilities.
  - apiGroups: [security.openshift.io]
    resources: [securitycontextconstraints]
    resourceNames: [privileged]
    verbs: [use]
  {{- end }}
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
