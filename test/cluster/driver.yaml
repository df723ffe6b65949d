# The test driver, deployed as real ones are. It borrows Node and its libraries from the guest.
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: driver }
spec:
  selector:
    matchLabels: { app: driver }
  template:
    metadata:
      labels: { app: driver }
    spec:
      hostNetwork: true
      terminationGracePeriodSeconds: 1
      containers:
        - name: driver
          image: localhost/busybox:test
          imagePullPolicy: Never
          command: [/host-node/bin/node, /drivers.cjs]
          # With no request it would get next to nothing of the guest's one busy CPU.
          resources: { requests: { cpu: 300m } }
          securityContext: { privileged: true }
          volumeMounts:
            - { name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: Bidirectional }
            - { name: data, mountPath: /data }
            - { name: program, mountPath: /drivers.cjs }
            - { name: node, mountPath: /host-node }
            - { name: lib, mountPath: /lib }
            - { name: lib64, mountPath: /lib64 }
      volumes:
        - { name: kubelet, hostPath: { path: /var/lib/kubelet } }
        - { name: data, hostPath: { path: /data } }
        - { name: program, hostPath: { path: /share/drivers.cjs } }
        - { name: node, hostPath: { path: /host-node } }
        - { name: lib, hostPath: { path: /usr/lib } }
        - { name: lib64, hostPath: { path: /usr/lib64 } }
