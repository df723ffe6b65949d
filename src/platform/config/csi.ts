import * as z from "zod/mini";
import { excludeProblem } from "../schema/exclude.ts";
import { isLabel } from "../schema/label.ts";
import { labelSchema, limits, pathSchema, podModesSchema } from "../schema/request.ts";
import { absolutePath, booleanValue, decimalNumber, socketPath } from "./values.ts";

export function objectName(kind: string) {
  const form = `must be the name of a ${kind}, made of a-z, 0-9, "-" and "."`;
  return z.string(form).check(z.regex(/^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$/, form));
}

const taintForm = "must be a taint's key alone, such as volready/not-ready";
const taintKey = /^([a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?\/)?[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?$/;

export const kubernetesConfigSchema = z.strictObject({
  /** Default: the pod's service account, or else kubelet's own kubeconfig. */
  kubeconfig: z.optional(absolutePath),
  /** Default: $NODE_NAME, the name in the credentials, or the host name. */
  nodeName: z.optional(objectName("Node object")),
  /** The key of the taints to remove from this node, once its pods would be served. */
  startupTaint: z.optional(z.string(taintForm).check(z.regex(taintKey, taintForm))),
});
type KubernetesConfig = z.infer<typeof kubernetesConfigSchema>;

export const defaultKubeconfig = (kubeletDir: string): string => `${kubeletDir}/kubeconfig`;

/** In a pod it stays unset, which stands for the service account. */
export const withDefaultKubeconfig = (
  config: KubernetesConfig,
  kubeletDir: string,
  env: NodeJS.ProcessEnv,
): KubernetesConfig =>
  env.KUBERNETES_SERVICE_HOST
    ? config
    : { ...config, kubeconfig: config.kubeconfig ?? defaultKubeconfig(kubeletDir) };

/** YAML 1.1, which Helm speaks, reads an unquoted `off` as false. */
const offAsWord = z.transform((value: unknown) => (value === false || value === "false" ? "off" : value));

const excludedPath = pathSchema.check(
  z.refine((path) => !excludeProblem(path), { error: ({ input }) => excludeProblem(String(input)) }),
);

const secondsForm = "must be a number of seconds from 0 to 3600, or off";

/** What may differ from volume to volume: by a rule, an attribute or a claim's annotation. */
export const volumeSettingsSchema = z.strictObject({
  policy: z.enum(
    ["pod", "on-root-mismatch", "always", "OnRootMismatch", "Always"],
    "must be pod, on-root-mismatch or always; it has no default, because a wrong guess does harm",
  ),
  modes: z.optional(podModesSchema),
  owner: z.optional(z.enum(["pod", "keep"], "must be pod or keep")),
  exclude: z.optional(z.array(excludedPath).check(z.maxLength(limits.excludes))),
  backgroundAfterSeconds: z.optional(
    z.pipe(offAsWord, z.union([decimalNumber(0, 3600), z.literal("off")], secondsForm)),
  ),
  idmap: z.optional(
    z.pipe(offAsWord, z.enum(["off", "group", "group-and-owner"], "must be off, group or group-and-owner")),
  ),
  limit: z.optional(z.pipe(offAsWord, z.enum(["off", "size"], "must be off or size"))),
});
export type VolumeSettings = z.infer<typeof volumeSettingsSchema>;

export const attributeNames = [...z.keyof(volumeSettingsSchema).options, "track"] as const;
export type AttributeName = (typeof attributeNames)[number];

const namesOfKind = (kind: string) =>
  z.optional(
    z
      .array(objectName(kind), "must be a list of names; leave the key out to match all")
      .check(z.minLength(1, "matches nothing; leave the key out to match all")),
  );

const labelForm = "must be pod, or user:role:type:level with categories from c0 to c1023";
const label = z.optional(labelSchema.check(z.refine((text) => text === "pod" || isLabel(text), labelForm)));
const labelBy = z.enum(["walk", "mount"], "must be walk or mount");

export const ruleMatchers = {
  namespaces: namesOfKind("namespace"),
  storageClasses: namesOfKind("StorageClass"),
};

const ruleSchema = z.strictObject({
  ...ruleMatchers,
  ...z.partial(volumeSettingsSchema).shape,
  label,
  labelBy: z.optional(labelBy),
});
export type Rule = z.infer<typeof ruleSchema>;

export const fsGroupPolicySchema = z.enum(
  ["File", "ReadWriteOnceWithFSType", "None"],
  "must be File, ReadWriteOnceWithFSType or None; copy it from the CSIDriver object",
);
export type FsGroupPolicy = z.infer<typeof fsGroupPolicySchema>;

const driverForm = "must be a CSI driver's name, as `kubectl get csidrivers` shows it";

const proxyEntrySchema = z.strictObject({
  driver: z.optional(z.string(driverForm).check(z.regex(/^[a-z0-9]([\w.-]{0,61}[a-z0-9])?$/i, driverForm))),
  listen: z.optional(socketPath),
  upstream: z.optional(socketPath),
  fsGroupPolicy: z.optional(fsGroupPolicySchema),
  ...volumeSettingsSchema.shape,
  label,
  labelBy: z._default(labelBy, "walk"),
  onFailure: z._default(z.enum(["continue", "fail"]), "continue"),
  passthrough: z._default(booleanValue, false),
  allowAttributes: z._default(z.array(z.enum(attributeNames)), []),
  allowOutsideLinks: z._default(booleanValue, true),
  track: z._default(booleanValue, false),
  rules: z._default(z.array(ruleSchema).check(z.maxLength(256)), []),
});

/** An entry of `csi` as it was written: with `driver`, or with `listen`, `upstream` and `fsGroupPolicy`. */
export type ProxyEntry = z.infer<typeof proxyEntrySchema>;

/** A proxy whose sockets and `fsGroupPolicy` are known. */
export type ProxyConfig = ProxyEntry & { listen: string; upstream: string; fsGroupPolicy: FsGroupPolicy };

/** In a checked config, an entry that names no driver gives all that a proxy needs. */
export const hasSockets = (entry: ProxyEntry): entry is ProxyConfig => entry.driver === undefined;

/** What metrics and records call the proxy. */
export const proxyName = ({ driver, listen }: ProxyEntry): string => driver ?? listen ?? "";

export const csiConfigSchema = z.array(proxyEntrySchema).check(z.maxLength(64));

export interface CsiSettings {
  csi?: ProxyEntry[];
  nri?: object;
  kubernetes?: KubernetesConfig;
}

/** With `driver` or `nri`, a missing `kubernetes` section means its defaults. */
export const kubernetesOf = ({ csi, nri, kubernetes }: CsiSettings): KubernetesConfig | undefined =>
  kubernetes ?? (nri || csi?.every(hasSockets) === false ? {} : undefined);

export interface ConfigProblem {
  path: (string | number)[];
  message: string;
}

/** The keys of an entry whose value is `pod`. */
function keysFromPod(entry: ProxyEntry): ConfigProblem["path"][] {
  const keysIn = (settings: object) =>
    Object.entries(settings).flatMap(([key, value]) => (value === "pod" && key !== "driver" ? key : []));
  return [
    ...keysIn(entry).map((key) => [key]),
    ...entry.rules.flatMap((rule, at) => keysIn(rule).map((key) => ["rules", at, key])),
  ];
}

/** Whether some publish through this proxy cannot do without the pod. */
export const needsPods = (entry: ProxyEntry): boolean =>
  !entry.passthrough &&
  (keysFromPod(entry).length > 0 || entry.rules.some((rule) => rule.namespaces || rule.storageClasses));

/** Whether some publish waits for the pod, given a way to the API server. */
export const readsPods = (entry: ProxyEntry): boolean =>
  needsPods(entry) ||
  (!entry.passthrough &&
    (entry.allowAttributes.some((name) => name !== "track") ||
      [entry, ...entry.rules].some(({ idmap = "off" }) => idmap !== "off")));

function socketProblems(entry: ProxyEntry, earlier: ProxyEntry[], all: ProxyEntry[]): ConfigProblem[] {
  const problems: ConfigProblem[] = [];
  const report = (key: keyof ProxyEntry, message: string) => problems.push({ path: [key], message });
  if (entry.driver !== undefined) {
    for (const key of ["listen", "upstream"] as const) {
      if (entry[key])
        report(key, "does not go with driver, which finds the socket itself; remove one of them");
    }
    if (earlier.some((other) => other.driver === entry.driver)) report("driver", "is named twice");
    return problems;
  }
  if (!entry.listen && !entry.upstream) return [{ path: ["driver"], message: `is required (${driverForm})` }];
  for (const key of ["listen", "upstream"] as const) {
    if (!entry[key]) report(key, "is required (listen and upstream go together; driver replaces both)");
  }
  if (!entry.fsGroupPolicy) {
    report(
      "fsGroupPolicy",
      "is required (File, ReadWriteOnceWithFSType or None, as in the CSIDriver object)",
    );
  }
  if (entry.listen && all.some((other) => other.upstream === entry.listen)) {
    report("listen", "is also an upstream; the proxy needs a socket of its own, beside the driver's");
  }
  if (entry.listen?.endsWith("/csi.sock") && entry.upstream?.endsWith("/volready.sock")) {
    report(
      "listen",
      "listen and upstream are swapped: listen is volready's own socket, upstream the driver's",
    );
  }
  if (entry.listen && earlier.some((other) => other.listen === entry.listen)) {
    report("listen", "is already used by another proxy");
  }
  return problems;
}

function problemsWithoutCluster(entry: ProxyEntry): ConfigProblem[] {
  if (entry.passthrough) return [];
  const message = "needs a kubernetes section, to read the pod and its volume";
  return [
    ...keysFromPod(entry).map((path) => ({
      path,
      message: "pod needs a kubernetes section, to read the pod",
    })),
    ...entry.allowAttributes.flatMap((name) =>
      name === "owner" || name === "limit"
        ? { path: ["allowAttributes"], message: `${name} ${message}` }
        : [],
    ),
    ...(entry.limit === "size" ? [{ path: ["limit"], message }] : []),
    ...entry.rules.flatMap((rule, at) =>
      (["namespaces", "storageClasses", "limit"] as const).flatMap((key) =>
        rule[key] && rule[key] !== "off" ? { path: ["rules", at, key], message } : [],
      ),
    ),
  ];
}

export function ruleProblems({
  rules,
  exclude = [],
}: Pick<ProxyEntry, "rules" | "exclude">): ConfigProblem[] {
  return rules.flatMap((rule, at) => {
    if (rules.slice(0, at).some((earlier) => !earlier.namespaces && !earlier.storageClasses)) {
      return { path: ["rules", at], message: "is never reached, since an earlier rule matches every volume" };
    }
    if (exclude.length + (rule.exclude?.length ?? 0) <= limits.excludes) return [];
    return {
      path: ["rules", at, "exclude"],
      message: `with the entry's own, more than ${limits.excludes} paths`,
    };
  });
}

/** The mistakes that no single key shows. */
export function csiConfigProblems(config: CsiSettings): ConfigProblem[] {
  return (config.csi ?? []).flatMap((entry, index, all) =>
    [
      ...socketProblems(entry, all.slice(0, index), all),
      ...ruleProblems(entry),
      ...(kubernetesOf(config) ? [] : problemsWithoutCluster(entry)),
    ].map(({ path, message }) => ({ path: ["csi", index, ...path], message })),
  );
}
