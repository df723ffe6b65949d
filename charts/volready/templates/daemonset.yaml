{{- $labelsMounts := include "volready.labelsMounts" . | empty | not }}
{{- $changesMounts := or $labelsMounts (include "volready.mapsMounts" . | empty | not) }}
{{- $readsDevices := and .Values.readDevices .Values.drivers }}
{{- $usesQuotas := include "volready.usesQuotas" . }}
{{- $taint := include "volready.startupTaint" . }}
{{- $guardsTaint := and $taint (include "volready.failsClosed" . | empty) }}
{{- $scheduling := pick .Values "tolerations" "nodeSelector" "affinity" "imagePullSecrets" }}
{{- if $taint }}
  {{- $scheduling = set $scheduling "tolerations" (append (.Values.tolerations | default list) (dict "key" $taint "operator" "Exists")) }}
{{- end }}
{{- $nriDirectory := dir (.Values.nri.socket | default "/var/run/nri/nri.sock") }}
{{- $annotations := dict "kubectl.kubernetes.io/default-container" "daemon" }}
{{- if include "volready.onOpenShift" . }}
  {{- $annotations = set $annotations "openshift.io/required-scc" "privileged" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "volready.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "volready.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "volready.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # No surge: a node has room for one daemon.
    rollingUpdate:
      maxUnavailable: {{ .Values.maxUnavailable }}
  template:
    metadata:
      labels: {{- merge (include "volready.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations: {{- merge $annotations .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "volready.name" . }}
      # The guard gets the token only for a startup taint.
      automountServiceAccountToken: false
      enableServiceLinks: false
      hostNetwork: {{ .Values.hostNetwork }}
      # The cluster's DNS may itself be waiting for this node.
      dnsPolicy: Default
      priorityClassName: {{ .Values.priorityClassName | quote }}
      # Time for the daemon to hand each driver back, or for the guard to do so if the daemon hangs.
      terminationGracePeriodSeconds: 60
      {{- if .Values.nri }}
      # So that the guard can end a frozen daemon, which could block the container runtime.
      shareProcessNamespace: true
      {{- end }}
      {{- with $scheduling }}
      {{- toYaml . | nindent 6 }}
      {{- end }}
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        seccompProfile:
          type: RuntimeDefault
        # Volumes carry the labels of other pods.
        seLinuxOptions:
          type: {{ .Values.seLinuxType | default "spc_t" }}
          # Without a level, kubelet picks one for each container, and logs an error for each volume that they share.
          level: s0
      initContainers:
        # A sidecar: it starts before the daemon, and is stopped after it.
        - name: guard
          restartPolicy: Always
          {{- include "volready.image" . | nindent 10 }}
          # It reads no config, so that it runs although that is bad.
          command:
            - volready
            - guard
            - {{ print "--kubelet-dir=" (clean .Values.kubeletDir) | quote }}
            {{- if $guardsTaint }}
            - --startup-taint={{ $taint }}
          {{- include "volready.nodeName" . | nindent 10 }}
            {{- end }}
          resources: {{- toYaml .Values.guard.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              # A driver's socket and its directory may belong to another user, and the guard links to that socket.
              add: [DAC_OVERRIDE, FOWNER]
            {{- if and .Values.nri (or $changesMounts $readsDevices) (semverCompare ">=1.30-0" .Capabilities.KubeVersion.Version) }}
            # The runtime's default profile forbids a signal to a privileged container.
            appArmorProfile: { type: Unconfined }
            {{- end }}
          volumeMounts:
            {{- include "volready.mounts" (dict "Values" .Values "propagation" "HostToContainer") | nindent 12 }}
            {{- if .Values.nri }}
            - name: run
              mountPath: /run/volready
              readOnly: true
            {{- end }}
            {{- if $guardsTaint }}
            - name: credentials
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
            {{- end }}
      containers:
        - name: daemon
          {{- include "volready.image" . | nindent 10 }}
          command: [volready, serve, --config, /etc/volready/config.yaml]
          {{- include "volready.nodeName" . | nindent 10 }}
            - name: POD_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.uid
          ports:
            - name: metrics
              containerPort: {{ .Values.metrics.port }}
          startupProbe:
            httpGet: { path: /healthz, port: metrics }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 60
          # The guard lets kubelet past a hung daemon long before this replaces it.
          livenessProbe:
            httpGet: { path: /healthz, port: metrics }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: metrics }
            timeoutSeconds: 10
          resources: {{- toYaml .Values.resources | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            {{- if or $changesMounts $readsDevices }}
            # Kubernetes lets only a privileged container change the node's mounts, or open a disk.
            privileged: true
            {{- else }}
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add:
                # Change owners, enter any directory, and change the modes and labels of others' files.
                - CHOWN
                - DAC_OVERRIDE
                - FOWNER
                # Set the setgid bit for a group of others, and prove that nobody wrote to a set-ID file.
                - FSETID
                - LEASE
                # Mark an unfinished walk on the volume itself, where other nodes see it.
                - SYS_ADMIN
                {{- if .Values.drivers }}
                # Open an inode that a scan has found, without its name.
                - DAC_READ_SEARCH
                {{- end }}
                {{- if $usesQuotas }}
                # Change a volume that is at its limit.
                - SYS_RESOURCE
                {{- end }}
            {{- end }}
          volumeMounts:
            {{- include "volready.mounts" (dict "Values" .Values "propagation" ($changesMounts | ternary "Bidirectional" "HostToContainer")) | nindent 12 }}
            - name: run
              mountPath: /run/volready
            - name: state
              mountPath: {{ clean .Values.stateDir | quote }}
            - name: credentials
              mountPath: /var/run/secrets/kubernetes.io/serviceaccount
              readOnly: true
            {{- if $usesQuotas }}
            # The whole directory, because the project files are replaced by renaming.
            - name: etc
              mountPath: /host/etc
            {{- end }}
            # A container's own /dev lacks the disks that are attached after it has started.
            {{- if $changesMounts }}
            # A volume is mounted again by the name that its device has in the mount table.
            - name: dev
              mountPath: /dev
            {{- else if $readsDevices }}
            - name: dev
              mountPath: /host/dev
              readOnly: true
            {{- end }}
            {{- if .Values.nri }}
            # The whole directory, because the runtime makes its socket anew at each start.
            - name: nri
              mountPath: {{ quote $nriDirectory }}
              readOnly: true
            {{- end }}
            {{- range $index, $path := .Values.localPaths }}
            - name: local-{{ $index }}
              mountPath: {{ clean $path | quote }}
              mountPropagation: HostToContainer
            {{- end }}
            {{- if $labelsMounts }}
            # Writable, because the kernel is asked about a label by a write to this filesystem.
            - name: selinuxfs
              mountPath: /sys/fs/selinux
            - name: selinux-config
              mountPath: /etc/selinux
              readOnly: true
            {{- end }}
      volumes:
        - name: config
          configMap:
            name: {{ include "volready.configMap" . }}
        - name: run
          emptyDir: {}
        - name: kubelet
          hostPath:
            path: {{ clean .Values.kubeletDir | quote }}
            type: Directory
        - name: state
          hostPath:
            path: {{ clean .Values.stateDir | quote }}
            type: DirectoryOrCreate
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: { path: token }
              - configMap: { name: kube-root-ca.crt }
        {{- if $usesQuotas }}
        - name: etc
          hostPath: { path: /etc, type: Directory }
        {{- end }}
        {{- if or $changesMounts $readsDevices }}
        - name: dev
          hostPath: { path: /dev, type: Directory }
        {{- end }}
        {{- if .Values.nri }}
        - name: nri
          hostPath:
            path: {{ quote $nriDirectory }}
            type: DirectoryOrCreate
        {{- end }}
        {{- range $index, $path := .Values.localPaths }}
        - name: local-{{ $index }}
          hostPath:
            path: {{ clean $path | quote }}
            type: DirectoryOrCreate
        {{- end }}
        {{- if $labelsMounts }}
        - name: selinuxfs
          hostPath: { path: /sys/fs/selinux, type: Directory }
        - name: selinux-config
          hostPath: { path: /etc/selinux, type: Directory }
        {{- end }}
        {{- range $index, $path := .Values.extraHostPaths }}
        - name: extra-{{ $index }}
          hostPath:
            path: {{ clean $path | quote }}
            type: DirectoryOrCreate
        {{- end }}
