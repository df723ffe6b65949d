// Decides what a published volume needs. Once kubelet delegates, it applies none of its own conditions,
// so they are applied here.
import * as z from "zod/mini";
import type { ProxyConfig } from "../config/csi.ts";
import { booleanValue } from "../config/values.ts";
import type { PodIdentity } from "../kubernetes/cluster.ts";
import { changePolicyOf, fileLabelOf, runAsUserOf } from "../kubernetes/pod-spec.ts";
import {
  excludeSchema,
  limits,
  modesSchema,
  type PrepareRequest,
  parseRequest,
  policySchema,
} from "../schema/request.ts";
import { Refusal } from "../util/errors.ts";
import { quote } from "../util/escape.ts";
import type { ProxyContext } from "./context.ts";
import type { PublishRequest } from "./messages.ts";

/** SINGLE_NODE_WRITER, SINGLE_NODE_SINGLE_WRITER and SINGLE_NODE_MULTI_WRITER. */
const readWriteOnceModes = [1, 6, 7];
const kubeletTarget = /\/pods\/([^/]+)\/volumes\/kubernetes\.io~csi\/([^/]+)\/mount\/?$/;

const commaList = z.transform((text: string) => text.split(",").flatMap((item) => item.trim() || []));
const attributesSchema = z.object({
  "volready/modes": z.optional(modesSchema),
  "volready/exclude": z.optional(z.pipe(z.pipe(z.string(), commaList), excludeSchema)),
  "volready/policy": z.optional(policySchema),
  "volready/track": z.optional(booleanValue),
});

/** The proxy's settings, with the attributes that the operator allows laid over them. */
export function settingsFor({ attributes }: PublishRequest, config: ProxyConfig): ProxyConfig {
  const keys = config.allowAttributes.map((name) => `volready/${name}`);
  const given = parseRequest(
    attributesSchema,
    Object.fromEntries(keys.map((key) => [key, attributes.get(key)])),
  );
  return {
    ...config,
    modes: given["volready/modes"] ?? config.modes,
    exclude: [...(config.exclude ?? []), ...(given["volready/exclude"] ?? [])],
    policy: given["volready/policy"] ?? config.policy,
    track: given["volready/track"] ?? config.track,
  };
}

function groupFor({ mount, accessMode }: PublishRequest, { fsGroupPolicy }: ProxyConfig): number | undefined {
  if (!mount?.group || fsGroupPolicy === "None") return undefined;
  const isLocalDisk = mount.fsType !== "" && readWriteOnceModes.includes(accessMode);
  if (fsGroupPolicy === "ReadWriteOnceWithFSType" && !isLocalDisk) return undefined;
  if (!/^\d{1,10}$/.test(mount.group) || Number(mount.group) > limits.maxId) {
    throw new Refusal("invalid-request", `the mount group ${quote(mount.group)} is no group ID`);
  }
  return Number(mount.group);
}

/** Plain data, so that it can be stored. */
export interface PublishPlan {
  request: PrepareRequest;
  pod?: PodIdentity;
  backgroundAfterSeconds?: number;
  idmap: "off" | "group" | "group-and-owner";
  /** The user on which the containers that mount the volume agree. */
  runAsUser?: number;
  inUserNamespace: boolean;
}

/** Undefined when there is nothing to do. Throws `PodUnreadable`, or a refusal for a bad attribute or group. */
export async function planPublish(
  publish: PublishRequest,
  { config, cluster }: ProxyContext,
  signal: AbortSignal,
): Promise<PublishPlan | undefined> {
  if (!publish.mount || publish.readOnly) return undefined;
  const settings = settingsFor(publish, config);
  const group = groupFor(publish, settings);
  // A context= mount gives every file its label already.
  let label = publish.mount.hasContextFlag ? undefined : settings.label;
  let policy = settings.policy === "pod" ? undefined : settings.policy;
  const { idmap = "off", backgroundAfterSeconds } = settings;

  const [, uid, volume = ""] = kubeletTarget.exec(publish.targetPath) ?? [];
  let name = publish.attributes.get("csi.storage.k8s.io/pod.name");
  let namespace = publish.attributes.get("csi.storage.k8s.io/pod.namespace");
  let runAsUser: number | undefined;
  let inUserNamespace = false;
  const needsPod = !policy || settings.owner === "pod" || (idmap !== "off" && cluster.configured);
  if (label === "pod" || (group !== undefined && needsPod)) {
    const pod = await cluster.pods.read({ uid, name, namespace }, signal);
    ({ name, namespace } = pod.metadata ?? {});
    runAsUser = runAsUserOf(pod, volume);
    inUserNamespace = pod.spec?.hostUsers === false;
    if (group !== undefined) policy ??= changePolicyOf(pod);
    if (label === "pod") label = await fileLabelOf(pod, volume);
  }

  if (group === undefined && label === undefined && !settings.track) return undefined;
  return {
    request: {
      path: publish.targetPath,
      group,
      owner: settings.owner === "pod" ? runAsUser : undefined,
      label,
      policy,
      modes: group === undefined ? undefined : settings.modes,
      exclude: settings.exclude,
      allowOutsideLinks: settings.allowOutsideLinks || undefined,
      track: settings.track || undefined,
    },
    pod: uid && name && namespace ? { namespace, name, uid } : undefined,
    backgroundAfterSeconds: backgroundAfterSeconds === "off" ? undefined : backgroundAfterSeconds,
    idmap,
    runAsUser,
    inUserNamespace,
  };
}
