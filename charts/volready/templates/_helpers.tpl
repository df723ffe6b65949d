{{- define "volready.name" -}}
{{ contains "volready" .Release.Name | ternary .Release.Name (print .Release.Name "-volready") | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "volready.selector" -}}
app.kubernetes.io/name: volready
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "volready.labels" -}}
{{ include "volready.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "volready.image" -}}
{{- $name := print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) }}
{{- if and .Values.image.digest (not (contains "@" $name)) }}
  {{- $name = print $name "@" .Values.image.digest }}
{{- end -}}
image: {{ quote $name }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The daemon's config file. */}}
{{- define "volready.config" -}}
{{- if not (or .Values.drivers .Values.nri) }}
  {{- fail "name the CSI drivers to attach to, as in --set drivers={ebs.csi.aws.com}; `kubectl get csidrivers` lists them. For volumes with no driver, set nri.storageClasses" }}
{{- end }}
{{- if and .Values.nri (not (or .Values.nri.storageClasses .Values.nri.emptyDir)) }}
  {{- fail "nri serves nothing: name some nri.storageClasses, or set nri.emptyDir" }}
{{- end }}
{{- range $key, $value := dict "csi" "drivers" "nri" "nri" "kubeletDir" "kubeletDir" "stateDir" "stateDir" "metrics" "metrics.port" }}
  {{- if hasKey $.Values.config $key }}
    {{- fail (printf "config.%s must agree with the pod, so the chart writes it: set the value %s" $key $value) }}
  {{- end }}
{{- end }}
{{- range concat .Values.extraHostPaths .Values.localPaths (list .Values.stateDir) }}
  {{- if hasPrefix (print (clean $.Values.kubeletDir) "/") (print (clean .) "/") }}
    {{- fail (printf "%s must lie outside kubeletDir: a mount below that directory would spread to the node" .) }}
  {{- end }}
{{- end }}

{{- $common := dict "policy" "pod" }}
{{- if .Values.fastStarts }}
  {{- $common = merge $common (dict "backgroundAfterSeconds" 0.5 "idmap" "group") }}
{{- end }}
{{- if .Values.selinux }}
  {{- $common = merge $common (dict "label" "pod" "labelBy" "mount") }}
{{- end }}
{{- with .Values.rules }}
  {{- $common = set $common "rules" . }}
{{- end }}
{{- $entries := list }}
{{- range .Values.drivers }}
  {{- $own := kindIs "string" . | ternary (dict "driver" .) . }}
  {{- $entries = append $entries (mergeOverwrite (deepCopy $common) (deepCopy $.Values.csi) $own) }}
{{- end }}

{{- $config := dict "csi" $entries "kubernetes" dict "metrics" (dict "listen" (printf ":%d" (int .Values.metrics.port))) }}
{{- $config = merge $config (dict "kubeletDir" (clean .Values.kubeletDir) "stateDir" (clean .Values.stateDir)) }}
{{- $projectFiles := dict "projectsFile" "/host/etc/projects" "projidFile" "/host/etc/projid" }}
{{- $config = set $config "quota" (include "volready.usesQuotas" . | empty | ternary (dict "mode" "off") $projectFiles) }}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) }}
{{- if .Values.startupTaint }}
  {{- $config = set $config "kubernetes" (merge $config.kubernetes (dict "startupTaint" "volready/not-ready")) }}
{{- else if $config.kubernetes.startupTaint }}
  {{- fail "config.kubernetes.startupTaint only changes the key: set startupTaint=true too, which grants the right to remove it" }}
{{- end }}
{{- with .Values.nri }}
  {{- $config = set $config "nri" . }}
{{- end }}
{{- range .Values.localPaths }}
  {{- $allowed := $config.allowedPaths | default (list (print $config.kubeletDir "/pods/*/volumes/*/*")) }}
  {{- $config = set $config "allowedPaths" (append $allowed (print (clean .) "/*")) }}
{{- end }}
{{- toYaml $config }}
{{- end }}

{{/* Not empty if volumes may get project IDs, which any limit needs. */}}
{{- define "volready.usesQuotas" -}}
{{- if .Values.projectQuotas }}yes{{ end }}
{{- range concat .Values.drivers .Values.rules (list .Values.csi .Values.nri) }}
  {{- if kindIs "map" . }}
    {{- if has "limit" (.allowAttributes | default list) }}yes{{ end }}
    {{- range append (.rules | default list) . }}
      {{- if eq (toString .limit) "size" }}yes{{ end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The key of the startup taint, if there is one. */}}
{{- define "volready.startupTaint" -}}
{{ (include "volready.config" . | fromYaml).kubernetes.startupTaint | default "" }}
{{- end }}

{{/* Not empty if some driver's pods must rather wait than start without volready. */}}
{{- define "volready.failsClosed" -}}
{{- range (include "volready.config" . | fromYaml).csi }}
  {{- if eq (toString .onFailure) "fail" }}yes{{ end }}
{{- end }}
{{- end }}

{{- define "volready.nodeName" -}}
env:
  - name: NODE_NAME
    valueFrom:
      fieldRef:
        fieldPath: spec.nodeName
{{- end }}

{{- define "volready.onOpenShift" -}}
{{- if or .Values.openshift (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}yes{{ end }}
{{- end }}

{{/* Each config has its own ConfigMap, so that a bad one reaches only the nodes that the upgrade has reached. */}}
{{- define "volready.configMap" -}}
{{ include "volready.name" . }}-{{ include "volready.config" . | sha256sum | trunc 10 }}
{{- end }}

{{/* Not empty if any driver, rule or claim may map a mount. Helm reads a bare `off` as false. */}}
{{- define "volready.mapsMounts" -}}
{{- range (include "volready.config" . | fromYaml).csi }}
  {{- if has "idmap" (.allowAttributes | default list) }}yes{{ end }}
  {{- range append (.rules | default list) . }}
    {{- if and .idmap (ne (toString .idmap) "off") }}yes{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Not empty if any driver or rule gives a label by mount. */}}
{{- define "volready.labelsMounts" -}}
{{- range (include "volready.config" . | fromYaml).csi }}
  {{- range append (.rules | default list) . }}
    {{- if eq (toString .labelBy) "mount" }}yes{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The mounts of both containers. Without propagation they would miss new volumes, and keep old ones busy. */}}
{{- define "volready.mounts" -}}
- name: config
  mountPath: /etc/volready
  readOnly: true
- name: kubelet
  mountPath: {{ clean .Values.kubeletDir | quote }}
  mountPropagation: {{ .propagation }}
{{- range $index, $path := .Values.extraHostPaths }}
- name: extra-{{ $index }}
  mountPath: {{ clean $path | quote }}
  mountPropagation: HostToContainer
{{- end }}
{{- end }}
