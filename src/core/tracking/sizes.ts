// `limit: size`: learns each volume's size, follows its expansion, and tells its pods where it is not enforced.
import type { PodIdentity } from "../../platform/kubernetes/cluster.ts";
import { parseQuantity } from "../../platform/schema/quantity.ts";
import { messageOf } from "../../platform/util/errors.ts";
import { escapeName } from "../../platform/util/escape.ts";
import { size as inWords } from "../../platform/util/format.ts";
import type { Tracking } from "./context.ts";
import { reconcile } from "./steps/reconcile.ts";
import type { Size } from "./store/record.ts";
import type { TrackedVolume } from "./store/volume.ts";

/** A pod waits no longer for its volume's capacity. `followSizes` reads it later. */
const readMilliseconds = 5000;

/** Adds the capacity of the PersistentVolume, unless it is given or cannot be read. Never rejects. */
export async function withCapacity(tracking: Tracking, size: Size): Promise<Size> {
  const { persistentVolume } = size;
  if (size.bytes !== undefined || !persistentVolume) return size;
  try {
    const signal = AbortSignal.timeout(readMilliseconds);
    const { capacity } = await tracking.cluster().persistentVolume(persistentVolume, signal);
    return { persistentVolume, bytes: bytesIn(capacity?.storage) };
  } catch (error) {
    tracking.log.debug({ persistentVolume, cause: messageOf(error) }, "a capacity could not be read");
    return size;
  }
}

/** Reads each capacity again. kubelet's credentials may do so only while a pod of this node uses the volume. */
export async function followSizes(tracking: Tracking): Promise<void> {
  const { log, store } = tracking;
  for (const volume of store.all()) {
    const { persistentVolume } = volume.entry.size ?? {};
    await reportRaisedRequest(tracking, volume).catch((error) => {
      log.debug({ persistentVolume, cause: messageOf(error) }, "a claim could not be read");
    });
    if (!persistentVolume || volume.pods.length === 0 || !volume.entry.project || volume.busy) continue;
    const size = await withCapacity(tracking, { persistentVolume });
    if (size.bytes === undefined || size.bytes === volume.entry.size?.bytes || volume.busy) continue;
    await volume.inTurn(async () => {
      await store.update(volume, (entry) => ({ ...entry, size: entry.size && size }));
      await reconcile(tracking, volume, {});
    });
    log.info({ path: escapeName(volume.path), bytes: size.bytes }, "the volume's size has changed");
    for (const pod of volume.pods) reportSize(tracking, volume, pod);
  }
}

/** A provisioner that cannot expand a volume, such as local-path, says nothing when its claim asks for more. */
async function reportRaisedRequest(
  tracking: Tracking,
  { entry: { size }, pods, method }: TrackedVolume,
): Promise<void> {
  const { persistentVolume, bytes } = size ?? {};
  const [{ namespace = "", claim = "" } = {}] = pods;
  if (!persistentVolume || !bytes || !claim || method?.by === "statfs") return;
  const cluster = tracking.cluster();
  const { request } = await cluster.claim(namespace, claim, AbortSignal.timeout(readMilliseconds));
  const asked = bytesIn(request) ?? 0;
  if (asked <= bytes) return;
  const capacity = (await withCapacity(tracking, { persistentVolume })).bytes;
  if (!capacity || asked <= capacity) return;
  const problem = `The volume of claim ${escapeName(claim)} has a size of ${inWords(capacity)}, though the claim asks for ${inWords(asked)}`;
  const cure = `Unless its provisioner expands it, raise spec.capacity.storage in PersistentVolume ${escapeName(persistentVolume)}`;
  for (const pod of pods.filter((each) => each.namespace === namespace && each.claim === claim)) {
    cluster.podEvents.post(pod, "Warning", "VolumeNotExpanded", `${problem}. ${cure}.`);
  }
}

/** Posts an event if the pod's volume is not held to its size, or is over it. `asked` is its own claim's. */
export function reportSize(tracking: Tracking, volume: TrackedVolume, pod: PodIdentity, asked?: Size): void {
  const { size } = volume.entry;
  // A whole filesystem ends at its own size.
  if (!size || volume.method?.by === "statfs") return;
  const { name, bytes = 0, limitBytes } = volume.describe();
  const subject = pod.claim ? `The volume of claim ${escapeName(pod.claim)}` : `The volume ${name}`;
  const warn = (reason: string, message: string): void => {
    tracking.log.warn({ path: escapeName(volume.path) }, `the volume ${message}`);
    tracking.cluster().podEvents.post(pod, "Warning", reason, `${subject} ${message}`);
  };
  const obstacle =
    asked && asked.persistentVolume !== size.persistentVolume
      ? `the larger PersistentVolume ${escapeName(size.persistentVolume ?? "")} names the same directory, which can have only one limit`
      : volume.whySizeIsNotEnforced();
  if (obstacle) {
    warn("VolumeNotLimited", `is not held to its size: ${obstacle}`);
  } else if (limitBytes && bytes >= limitBytes) {
    const figures = `${inWords(bytes)} of ${inWords(limitBytes)}`;
    warn("VolumeOverSize", `holds ${figures}, so writes fail until files are deleted or it is expanded`);
  }
}

/**
 * The API server spells a fractional size such as 0.1Gi in thousandths of a byte. Undefined for what is no size,
 * and for one beyond any disk.
 */
export function bytesIn(quantity = ""): number | undefined {
  try {
    return /^\d+m$/.test(quantity)
      ? Math.ceil(Number.parseInt(quantity, 10) / 1000)
      : parseQuantity(quantity);
  } catch {
    return undefined;
  }
}
