import * as z from "zod/mini";
import { excludeSchema, labelSchema, modesSchema } from "../schema/request.ts";
import { absolutePath, booleanValue, socketPath } from "./values.ts";

export const kubernetesConfigSchema = z.strictObject({
  kubeconfig: z._default(absolutePath, "/var/lib/kubelet/kubeconfig"),
  /** Default: the host name in lower case, as kubelet's is. */
  nodeName: z.optional(
    z.string().check(z.regex(/^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$/, "must be the name of a Node object")),
  ),
});
export type KubernetesConfig = z.infer<typeof kubernetesConfigSchema>;

const attributeNames = ["modes", "exclude", "policy", "track"] as const;
export type AttributeName = (typeof attributeNames)[number];

const labelShape = /^pod$|^[^:\s]+:[^:\s]+:[^:\s]+(:\S+)?$/;

const proxyConfigSchema = z.strictObject({
  listen: socketPath,
  upstream: socketPath,
  fsGroupPolicy: z.enum(
    ["File", "ReadWriteOnceWithFSType", "None"],
    "must be File, ReadWriteOnceWithFSType or None; copy it from the CSIDriver object",
  ),
  policy: z.enum(
    ["pod", "on-root-mismatch", "always", "OnRootMismatch", "Always"],
    "must be pod, on-root-mismatch or always; it has no default, because a wrong guess does harm",
  ),
  label: z.optional(labelSchema.check(z.regex(labelShape, "must be pod, or user:role:type:level"))),
  onFailure: z._default(z.enum(["continue", "fail"]), "continue"),
  passthrough: z._default(booleanValue, false),
  allowAttributes: z._default(z.array(z.enum(attributeNames)), []),
  modes: z.optional(modesSchema),
  exclude: z.optional(excludeSchema),
  track: z._default(booleanValue, false),
});
export type ProxyConfig = z.infer<typeof proxyConfigSchema>;

export const csiConfigSchema = z.array(proxyConfigSchema).check(z.maxLength(64));

export interface CsiSettings {
  csi?: ProxyConfig[];
  kubernetes?: KubernetesConfig;
}

export interface ConfigProblem {
  path: (string | number)[];
  message: string;
}

export const readsPods = (proxy: ProxyConfig): boolean =>
  !proxy.passthrough && (proxy.policy === "pod" || proxy.label === "pod");

/** The mistakes that no single key shows. */
export function csiConfigProblems({ csi = [], kubernetes }: CsiSettings): ConfigProblem[] {
  const problems: ConfigProblem[] = [];
  csi.forEach((proxy, index) => {
    const report = (key: keyof ProxyConfig, message: string) =>
      problems.push({ path: ["csi", index, key], message });
    if (readsPods(proxy) && !kubernetes) {
      report(proxy.policy === "pod" ? "policy" : "label", "pod needs a kubernetes section, to read the pod");
    }
    if (csi.some((other) => other.upstream === proxy.listen)) {
      report("listen", "is also an upstream; the proxy needs a socket of its own, beside the driver's");
    }
    if (csi.slice(0, index).some((other) => other.listen === proxy.listen)) {
      report("listen", "is already used by another proxy");
    }
  });
  return problems;
}
