# Every key of the last release, and every word that its proxies took.
socket: /run/other/volready.sock
socketGroup: 4242
stateDir: /var/lib/other
kubeletDir: /data/kubelet
allowedPaths: [/mnt/disks/*]
logLevel: debug
threads: 4
maxCallsPerSecond: 1000
ioPriority: idle
limits: { walks: 1, queue: 2, history: 3, connections: 4 }
metrics: { listen: "127.0.0.1:9846" }
quota:
  mode: require
  projectsFile: /etc/other-projects
  projidFile: /etc/other-projid
  firstProjectId: 100
  lastProjectId: 200
  maxVolumes: 5
  scanIntervalSeconds: 0.5
  walkIntervalSeconds: 6
  walkSharePercent: 7
discover: [/mnt/scratch/*]
kubernetes: { kubeconfig: /etc/kubernetes/kubelet.conf, nodeName: worker }
csi:
  - listen: /a/volready.sock
    upstream: /a/csi.sock
    fsGroupPolicy: File
    policy: pod
    label: pod
    onFailure: fail
    passthrough: true
    allowAttributes: [modes, exclude, policy, track]
    modes: keep
    exclude: [lost+found]
    track: true
  - { listen: /b/volready.sock, upstream: /b/csi.sock, fsGroupPolicy: None, policy: always, modes: kubelet }
  - {
      listen: /c/volready.sock,
      upstream: /c/csi.sock,
      fsGroupPolicy: File,
      policy: Always,
      modes: kubelet-read-only,
    }
  - {
      listen: /d/volready.sock,
      upstream: /d/csi.sock,
      fsGroupPolicy: File,
      policy: OnRootMismatch,
      label: "u:r:t:s0",
    }
  - {
      listen: /e/volready.sock,
      upstream: /e/csi.sock,
      fsGroupPolicy: ReadWriteOnceWithFSType,
      policy: on-root-mismatch,
    }
  - driver: disk.csi.example.com
    policy: pod
    modes: keep-private
    owner: pod
    allowOutsideLinks: true
    allowAttributes: [owner, backgroundAfterSeconds, idmap]
    backgroundAfterSeconds: 2
    idmap: group
    rules:
      - { namespaces: [restores], policy: always, modes: keep, exclude: [cache], idmap: group-and-owner }
      - { storageClasses: [slow], owner: keep, backgroundAfterSeconds: "off", idmap: "off" }
  - { driver: file.csi.example.com, policy: pod, allowOutsideLinks: false }
  - driver: block.csi.example.com
    policy: pod
    label: pod
    labelBy: mount
    limit: size
    allowAttributes: [limit]
    rules:
      - { namespaces: [legacy], label: "u:r:t:s0", labelBy: walk, limit: "off" }
nri:
  socket: /run/other/nri.sock
  storageClasses: [local-path]
  emptyDir: true
  policy: pod
  modes: kubelet
  owner: pod
  exclude: [cache]
  limit: size
  track: true
  allowAttributes: [policy, modes, owner, exclude, limit, track]
  rules:
    - {
        namespaces: [shop],
        storageClasses: [nfs],
        policy: always,
        modes: keep-private,
        owner: keep,
        limit: "off",
      }
