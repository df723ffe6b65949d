apiVersion: v2
name: volready
description: Prepares the volumes of a CSI driver in place of kubelet, so that pods do not wait on their file count
type: application
version: 0.2.0
appVersion: 0.2.0
# The guard is a sidecar container, so that it outlives the daemon.
kubeVersion: ">=1.29.0-0"
