// Decides what a published volume needs. Once kubelet delegates, it applies none of its own conditions,
// so they are applied here.
import * as z from "zod/mini";
import type { ProxyConfig } from "../config/csi.ts";
import { booleanValue } from "../config/values.ts";
import { changePolicyOf, fileLabelOf } from "../kubernetes/pod-spec.ts";
import type { PodReader } from "../kubernetes/pods.ts";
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

/** Undefined when there is nothing to do. Throws `PodUnreadable`, or a refusal for a bad attribute or group. */
export async function planPublish(
  publish: PublishRequest,
  config: ProxyConfig,
  pods: PodReader,
  signal: AbortSignal,
): Promise<PrepareRequest | undefined> {
  if (!publish.mount || publish.readOnly) return undefined;
  const settings = settingsFor(publish, config);
  const group = groupFor(publish, settings);
  // A context= mount gives every file its label already.
  let label = publish.mount.hasContextFlag ? undefined : settings.label;
  let policy = settings.policy === "pod" ? undefined : settings.policy;

  if (label === "pod" || (group !== undefined && !policy)) {
    const [, uid, volume = ""] = kubeletTarget.exec(publish.targetPath) ?? [];
    const pod = await pods.read(
      {
        uid,
        name: publish.attributes.get("csi.storage.k8s.io/pod.name"),
        namespace: publish.attributes.get("csi.storage.k8s.io/pod.namespace"),
      },
      signal,
    );
    if (group !== undefined) policy ??= changePolicyOf(pod);
    if (label === "pod") label = await fileLabelOf(pod, volume);
  }

  if (group === undefined && label === undefined && !settings.track) return undefined;
  return {
    path: publish.targetPath,
    group,
    label,
    policy,
    modes: group === undefined ? undefined : settings.modes,
    exclude: settings.exclude,
    track: settings.track || undefined,
  };
}
