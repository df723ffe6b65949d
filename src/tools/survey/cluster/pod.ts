// The pod that surveys one node. It has no credentials, and can read the node's volumes but nothing else of it.
import type { V1Pod } from "@kubernetes/client-node";
import { escapeName } from "../../../platform/util/escape.ts";

export interface PodOptions {
  image: string;
  pullSecret?: string;
  kubeletDir: string;
  seconds: number;
  timeoutSeconds: number;
}

/** Its value names one run of the survey. */
export const runLabel = "volready/survey";

export const hostPathInPod = (index: number): string => `/claims/${index}`;

export function surveyPod(
  { name, run, node, hostPaths }: { name: string; run: string; node?: string; hostPaths: string[] },
  { image, pullSecret, kubeletDir, seconds, timeoutSeconds }: PodOptions,
): V1Pod {
  const mounts = [
    // The runtime would create a path that is missing, unless it has a type.
    { name: "kubelet", hostPath: { path: kubeletDir, type: "Directory" }, mountPath: kubeletDir },
    ...hostPaths.map((path, index) => ({
      name: `claim-${index}`,
      hostPath: { path, type: "Directory" },
      mountPath: hostPathInPod(index),
    })),
  ];
  const claimFlags = hostPaths.map((_, index) => `--claim=${hostPathInPod(index)}`);
  return {
    metadata: { name, labels: { "app.kubernetes.io/name": "volready-survey", [runLabel]: run } },
    spec: {
      nodeName: node,
      restartPolicy: "Never",
      // Ends the pod even if the command that started it has died.
      activeDeadlineSeconds: Math.ceil(timeoutSeconds),
      terminationGracePeriodSeconds: 0,
      tolerations: [{ operator: "Exists" }],
      automountServiceAccountToken: false,
      enableServiceLinks: false,
      // It uses no network. This spares it the wait for an address, and any injected sidecar.
      hostNetwork: true,
      dnsPolicy: "Default",
      imagePullSecrets: pullSecret ? [{ name: pullSecret }] : undefined,
      securityContext: {
        runAsUser: 0,
        seLinuxOptions: { type: "spc_t" },
        seccompProfile: { type: "RuntimeDefault" },
      },
      volumes: mounts.map(({ name, hostPath }) => ({ name, hostPath })),
      containers: [
        {
          name: "survey",
          image,
          imagePullPolicy: "IfNotPresent",
          args: ["survey", "--report", `--kubelet-dir=${kubeletDir}`, `--seconds=${seconds}`, ...claimFlags],
          terminationMessagePolicy: "FallbackToLogsOnError",
          // kubelet would reject any request on a node that is full.
          resources: { requests: { memory: "0" }, limits: { memory: "512Mi" } },
          securityContext: {
            readOnlyRootFilesystem: true,
            allowPrivilegeEscalation: false,
            // Enter any directory, and leave its access time alone.
            capabilities: { drop: ["ALL"], add: ["DAC_READ_SEARCH", "FOWNER"] },
          },
          // Without propagation the pod would keep a volume busy after kubelet has unmounted it.
          volumeMounts: mounts.map(({ name, mountPath }) => ({
            name,
            mountPath,
            readOnly: true,
            mountPropagation: "HostToContainer",
          })),
        },
      ],
    },
  };
}

const hopeless = /^(ErrImage|ImagePullBackOff|InvalidImageName|CreateContainer)/;

/** Why the pod will give no report, if that is clear already. */
export function failureOf({ status }: V1Pod): string | undefined {
  const { waiting, terminated } = status?.containerStatuses?.[0]?.state ?? {};
  const explained = ({ reason, message }: { reason?: string; message?: string }): string =>
    escapeName(
      `its pod failed (${reason ?? "no reason given"})${message ? `: ${message.trim().slice(-400)}` : ""}`,
    );
  if (waiting && hopeless.test(waiting.reason ?? "")) return explained(waiting);
  if (status?.phase !== "Failed") return undefined;
  return explained(status.reason || !terminated ? status : terminated);
}
