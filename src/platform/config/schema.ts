import * as z from "zod/mini";
import { defaultSocket } from "../schema/http.ts";
import { limits, pacingSchema } from "../schema/request.ts";
import { defaultKubeletDir, namesOf } from "../util/paths.ts";
import { csiConfigSchema, kubernetesConfigSchema, withDefaultKubeconfig } from "./csi.ts";
import { nriConfigSchema } from "./nri.ts";
import { discoverConfigSchema, quotaConfigSchema } from "./quota.ts";
import { absolutePath, pathPattern, quotedNumber, socketPath, wholeNumber } from "./values.ts";

export const defaultConfigFile = "/etc/volready/config.yaml";

/** Splits "HOST:PORT", "[IPV6]:PORT" or ":PORT" (every address). */
export function parseListenAddress(text: string): { host: string; port: number } | undefined {
  const match = /^(?:\[([0-9a-f:.]+)\]|([\w.-]*)):(\d{1,5})$/i.exec(text);
  if (!match || Number(match[3]) > 65_535) return undefined;
  return { host: match[1] ?? match[2] ?? "", port: Number(match[3]) };
}

const groupForm = "must be a group's name or ID";
const addressForm = 'must be "HOST:PORT", such as "127.0.0.1:9846"';
const listenAddress = z.string(addressForm).check(z.refine((text) => parseListenAddress(text), addressForm));

const kubeletDirSchema = z.pipe(
  absolutePath.check(
    z.refine((path) => namesOf(path).length > 0, "must be kubelet's --root-dir, which is not /"),
    z.refine((path) => !namesOf(path).includes(".."), 'must not hold ".."'),
    z.refine((path) => !path.includes("*"), 'must be one directory, with no "*"'),
  ),
  z.transform((path: string) => `/${namesOf(path).join("/")}`),
);

const limitsSchema = z.strictObject({
  /** Walks that run at once. A skip is no walk. */
  walks: z._default(wholeNumber(1, 4096), 128),
  /** Jobs that wait for another job on their tree. */
  queue: z._default(wholeNumber(1, 4096), 256),
  /** Finished jobs that can still be read. */
  history: z._default(wholeNumber(1, 10_000), 256),
  connections: z._default(wholeNumber(1, 10_000), 512),
});

/** The keys as they are written, before one key gives another its default. */
export const configKeys = z.strictObject({
  socket: z._default(socketPath, defaultSocket),
  socketGroup: z.optional(
    z.union(
      [wholeNumber(0, limits.maxId), z.string().check(z.regex(/^\w[\w.@-]*\$?$/, groupForm))],
      groupForm,
    ),
  ),
  stateDir: z._default(absolutePath, "/var/lib/volready"),
  kubeletDir: z._default(kubeletDirSchema, defaultKubeletDir),
  allowedPaths: z.optional(z.array(pathPattern, "must be a list of path patterns; [] allows none")),
  logLevel: z._default(z.enum(["trace", "debug", "info", "warn", "error", "silent"]), "info"),
  threads: z.optional(quotedNumber(pacingSchema.shape.threads)),
  maxCallsPerSecond: z.optional(quotedNumber(pacingSchema.shape.maxCallsPerSecond)),
  ioPriority: pacingSchema.shape.ioPriority,
  limits: z.prefault(limitsSchema, {}),
  metrics: z.optional(z.strictObject({ listen: z.optional(listenAddress) })),
  quota: quotaConfigSchema,
  discover: discoverConfigSchema,
  kubernetes: z.optional(kubernetesConfigSchema),
  csi: z.optional(csiConfigSchema),
  nri: z.optional(nriConfigSchema),
});

export const configSchema = z.pipe(
  configKeys,
  z.transform((config: z.infer<typeof configKeys>) => ({
    ...config,
    allowedPaths: config.allowedPaths ?? [`${config.kubeletDir}/pods/*/volumes/*/*`],
    ...(config.kubernetes && {
      kubernetes: withDefaultKubeconfig(config.kubernetes, config.kubeletDir, process.env),
    }),
  })),
);
export type Config = z.infer<typeof configSchema>;
