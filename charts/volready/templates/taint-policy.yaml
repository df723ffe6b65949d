{{- $taint := include "volready.startupTaint" . }}
{{- /* From 1.30 on, admission policies are stable, and a pod's token names its node. */}}
{{- if and $taint (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}
# RBAC can grant only the right to patch any field of any node. This narrows it to one taint on the pod's own node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ include "volready.name" . }}
  labels: {{- include "volready.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes]
        operations: [UPDATE]
  matchConditions:
    - name: from-volready
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ include "volready.name" . }}'
  variables:
    - name: specs
      expression: "[dyn(oldObject.spec), dyn(object.spec)]"
    - name: metadata
      expression: "[dyn(oldObject.metadata), dyn(object.metadata)]"
  validations:
    - message: volready may change only the node on which its pod runs
      expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
    - message: volready may only remove the taint {{ $taint }}
      expression: >-
        object.spec.?taints.orValue([]) == oldObject.spec.?taints.orValue([]).filter(taint, taint.key != '{{ $taint }}')
    - message: volready may change nothing of a node but its taints
      expression: >-
        variables.specs.all(one, variables.specs.all(other,
          one.all(key, key == 'taints' || (key in other && one[key] == other[key])))) &&
        variables.metadata.all(one, variables.metadata.all(other,
          one.all(key, key == 'managedFields' || (key in other && one[key] == other[key]))))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ include "volready.name" . }}
  labels: {{- include "volready.labels" . | nindent 4 }}
spec:
  policyName: {{ include "volready.name" . }}
  validationActions: [Deny]
{{- end }}
