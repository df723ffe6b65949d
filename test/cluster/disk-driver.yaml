# A driver of disks that are attached to one node at a time. It does not tolerate the startup taint, so it
# registers after volready has started. It borrows Node and its libraries from the guest.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata: { name: disk.csi.test }
spec: { attachRequired: true, fsGroupPolicy: File }
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: disk-driver }
spec:
  selector:
    matchLabels: { app: disk-driver }
  template:
    metadata:
      labels: { app: disk-driver }
    spec:
      hostNetwork: true
      # The driver ignores SIGTERM, so it is killed and leaves its socket behind.
      terminationGracePeriodSeconds: 1
      containers:
        - &container
          name: registrar
          args: [registrar, disk.csi.test]
          image: localhost/busybox:test
          imagePullPolicy: Never
          command: [/host-node/bin/node, /driver.cjs]
          env:
            - { name: NODE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
          resources: { requests: { cpu: 100m } }
          securityContext: { privileged: true }
          volumeMounts:
            - { name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional }
            - { name: shared, mountPath: /shared }
            - { name: dev, mountPath: /dev }
            - { name: program, mountPath: /driver.cjs }
            - { name: node, mountPath: /host-node }
            - { name: lib, mountPath: /lib }
            - { name: lib64, mountPath: /lib64 }
        - <<: *container
          name: driver
          args: [driver, disk.csi.test, $(NODE_NAME)]
      volumes:
        - { name: kubelet, hostPath: { path: /var/lib/kubelet } }
        - { name: shared, emptyDir: {} }
        - { name: dev, hostPath: { path: /dev } }
        - { name: program, hostPath: { path: /share/disk-driver.cjs } }
        - { name: node, hostPath: { path: /host-node } }
        - { name: lib, hostPath: { path: /usr/lib } }
        - { name: lib64, hostPath: { path: /usr/lib64 } }
