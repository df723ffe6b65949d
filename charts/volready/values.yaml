# docs/install.md describes these values.

# The CSI drivers to attach to, as `kubectl get csidrivers` names them. Name some, or set `nri` below.
# An entry may also be a whole csi[] entry of the config, such as {driver: NAME, modes: keep-private}.
drivers: []

# Lets a pod start before its walk ends, and changes a volume's group with no walk:
# backgroundAfterSeconds: 0.5 and idmap: group. Mapping a mount makes the daemon's container privileged.
fastStarts: false

# Gives each volume the pod's SELinux label by its mount, so that no file is relabelled: label: pod and labelBy: mount.
# This too makes the daemon's container privileged.
selinux: false

# Removes the taint volready/not-ready from each node once volready serves there, so that a new node's pods wait for it.
# The node pool must register its nodes with that taint. This grants the right to patch nodes.
startupTaint: false

# The SELinux type of volready's containers. On Bottlerocket, `selinux: true` needs super_t.
seLinuxType: spc_t

# Lets the daemon read ext4's inode tables from the disk, which makes a restart many times faster.
# With any driver, it makes the daemon's container privileged.
readDevices: true

# The config's nri section, for volumes that have no CSI driver: docs/local-volumes.md.
# For example {storageClasses: [local-path], emptyDir: true, limit: size}.
nri: {}
# The directories of the node that hold those classes' hostPath and local volumes, such as /var/lib/rancher/k3s/storage.
localPaths: []

# csi[].rules, for every driver: settings for some namespaces or storage classes.
rules: []
# Other csi[] keys, for every driver.
csi: {}
# Other top-level keys of the config.
config: {}

# Paths on the node.
kubeletDir: /var/lib/kubelet
stateDir: /var/lib/volready
# Directories outside kubeletDir that hold a driver's socket, or that config.allowedPaths names.
extraHostPaths: []

# Lets tracked volumes use project quotas. Their IDs are recorded in the node's /etc, which is then mounted,
# if it can be written. Any `limit: size` implies it.
projectQuotas: false

# Lets the pods use the `privileged` SCC. It is implied where Helm can see that the cluster is OpenShift.
openshift: false

image:
  repository: localhost/volready
  # Default: the chart's appVersion.
  tag: ""
  # sha256:..., which decides the image whatever the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# No CPU limits: throttling would slow every walk, and the pods that wait for one.
# On a busy node, the CPU request sets the share that a walk gets.
resources:
  requests: { cpu: 200m, memory: 160Mi }
  limits: { memory: 512Mi }
guard:
  resources:
    requests: { cpu: 5m, memory: 48Mi }
    limits: { memory: 128Mi }

metrics:
  # Serves /metrics, /healthz and /readyz, with no authentication.
  port: 9846
# These two need the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  labels: {}

# Wherever a driver may run.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
priorityClassName: system-node-critical
hostNetwork: false
podAnnotations: {}
podLabels: {}
# Nodes that an upgrade takes at once. Meanwhile kubelet walks for itself there.
maxUnavailable: 10%
