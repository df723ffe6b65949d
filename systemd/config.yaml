# volready's configuration. Every key is optional. To set one, remove the "#" that touches it.
# Apply a change with `systemctl reload volready`, which names any key that needs a restart.
# Every key is described in docs/configuration.md.

# Access to the socket is as good as root on the allowed paths.
# Its mode is 0600, or 0660 with socketGroup.
#socket: /run/volready/volready.sock
#socketGroup: 0

#stateDir: /var/lib/volready
#logLevel: info

# kubelet's --root-dir. The defaults of allowedPaths and kubeconfig follow it.
#kubeletDir: /var/lib/kubelet

# The API takes only paths at or below a match of these.
#allowedPaths:
#  - /var/lib/kubelet/pods/*/volumes/*/*

# Serves /metrics, /healthz and /readyz over TCP, and nothing else. Off when absent.
#metrics:
#  listen: "127.0.0.1:9846"

# auto: walk where a filesystem has no project quotas. require: refuse to start there. off: always walk.
#quota:
#  mode: auto
#  projectsFile: /etc/projects
#  projidFile: /etc/projid

# Track the usage of these volumes as they come and go. None when absent.
#discover:
#  - /var/lib/kubelet/pods/*/volumes/kubernetes.io~empty-dir/*

# Lets the CSI proxy read this node's pods. With csi[].driver, these keys have defaults.
#kubernetes:
#  kubeconfig: /var/lib/kubelet/kubeconfig
#  nodeName: worker-1

# One proxy for each CSI driver. Read docs/kubernetes.md first.
# `kubectl get csidrivers` lists their names.
#csi:
#  - driver: ebs.csi.aws.com
#    policy: pod
#    label: pod
#    onFailure: continue
#    passthrough: false

# Serves claims that have no CSI driver, and emptyDirs. Read docs/local-volumes.md first.
# allowedPaths must cover the claims' directories.
#nri:
#  storageClasses: [local-path]
#  emptyDir: true
#  limit: size
