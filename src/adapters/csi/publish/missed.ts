// The mounts that kubelet made while volready was away. Each is counted, and its pod is told if that made a difference.
import { mkdir, stat, utimes, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import type { PodPlan, VolumePod } from "../../../core/records/record.ts";
import { warn } from "../../../core/workers/report.ts";
import type { Pod } from "../../../platform/kubernetes/pod-spec.ts";
import { readMounts } from "../../../platform/tree/mountinfo.ts";
import { kubeletNames, podMountOf } from "../../../platform/util/paths.ts";
import { readJson } from "../../../platform/util/state-files.ts";
import { type ProxyContext, workerOf } from "../context.ts";
import { planPublish } from "../plan.ts";

const lookUpMs = 10_000;
/** A driver that is first served later than this after the daemon's start was added by a reload. */
const startingSeconds = 300;

/** Puts the driver's targets that no record knows on record. kubelet names their driver in a file beside each. */
export async function adoptUnknownMounts(context: ProxyContext): Promise<void> {
  const { config, services } = context;
  const unknown = new Set(readMounts().flatMap(({ mountPoint }) => podMountOf(mountPoint) ?? []));
  const isKnown = (podMount: string): boolean =>
    services.records.pods().some(({ id }) => podMountOf(id) === podMount);
  for (const { id } of services.records.pods()) unknown.delete(podMountOf(id) ?? "");
  for (const podMount of unknown) {
    const target = join(services.config.kubeletDir, podMount);
    const data = await readJson(join(dirname(target), "vol_data.json")).catch(() => undefined);
    if (data?.driverName === config.driver && typeof data?.volumeHandle === "string" && !isKnown(podMount))
      await workerOf(context, data.volumeHandle).adopt(target);
  }
}

/**
 * When volready was installed for this driver, in milliseconds since 1970. On a new node that is when kubelet took
 * the daemon's pod on, which is before its image arrived. The time is kept as that of an empty file.
 */
export async function installedAt({ config, services }: ProxyContext): Promise<number> {
  const file = join(services.config.stateDir, "installed-v1", encodeURIComponent(config.driver ?? ""));
  const known = await stat(file).catch(() => undefined);
  if (known) return known.mtimeMs;
  const uid = process.uptime() < startingSeconds ? process.env.POD_UID : undefined;
  const own = uid
    ? await services.cluster.pods.read({ uid }, AbortSignal.timeout(lookUpMs)).catch(() => undefined)
    : undefined;
  const time = new Date(own?.startTime ?? Date.now());
  // Without the file, the next daemon only counts fewer mounts.
  await mkdir(dirname(file), { recursive: true, mode: 0o700 })
    .then(() => writeFile(file, ""))
    .then(() => utimes(file, time, time))
    .catch(() => {});
  return time.getTime();
}

/** The settings of a plan that kubelet does not know. */
function settingsBeyondKubelet({ request, start, size }: PodPlan): string[] {
  const given = {
    modes: (request.modes ?? "kubelet") !== "kubelet",
    owner: request.owner !== undefined,
    exclude: Boolean(request.exclude?.length),
    label: request.label !== undefined,
    idmap: (start?.idmap ?? "off") !== "off",
    backgroundAfterSeconds: start?.backgroundAfterSeconds !== undefined,
    limit: size !== undefined,
  };
  return Object.entries(given).flatMap(([name, isGiven]) => (isGiven ? name : []));
}

/** The plan that the pod would have had. Only kubelet's own request could tell its volume's attributes. */
function planFor(context: ProxyContext, { id, volume }: VolumePod, pod: Pod): Promise<PodPlan | undefined> {
  const mount = { fsType: "unknown", group: `${pod.spec.securityContext?.fsGroup}`, hasContextFlag: false };
  const request = {
    volumeId: volume.name,
    stagingPath: "",
    targetPath: id,
    readOnly: false,
    accessMode: 0,
    mount,
  };
  const timeUp = AbortSignal.timeout(lookUpMs);
  return planPublish({ ...request, attributes: new Map() }, context, timeUp, { ignoresBadValues: true });
}

/** For a pod that was found running. `installed` is the result of `installedAt`. */
export async function reportMissed(
  context: ProxyContext,
  missed: VolumePod,
  installed: number,
): Promise<void> {
  const uid = kubeletNames(missed.id).podUid;
  const pod = await context.services.cluster.pods.read({ uid }, AbortSignal.timeout(lookUpMs));
  // A status keeps whole seconds only.
  if (typeof pod.lastStart !== "number" || pod.lastStart < Math.floor(installed / 1000) * 1000) return;
  context.metrics.missedMount();
  if (pod.spec.securityContext?.fsGroup === undefined) return;
  const plan = await planFor(context, missed, pod);
  const settings = plan?.request.group === undefined ? [] : settingsBeyondKubelet(plan);
  if (!plan || settings.length === 0) return;
  const lost = `was mounted while volready was away, so kubelet prepared it without these settings: ${settings.join(", ")}`;
  warn(
    context,
    { plan },
    "StartedWithoutVolready",
    `${lost}. A startup taint keeps pods off a new node until volready is ready`,
  );
}
