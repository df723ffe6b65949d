apiVersion: v2
name: volready
description: Prepares and limits the volumes of pods, so that no pod waits on its file count
type: application
version: 0.4.0
appVersion: 0.4.0
# The guard is a sidecar container, so that it outlives the daemon.
kubeVersion: ">=1.29.0-0"
