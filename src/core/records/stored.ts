// A record as it is stored, and the files in which earlier releases kept the same facts.
import type { PodStart, View } from "../prepare/model.ts";
import type { PodPlan, PodState, Stage, VolumePod } from "./record.ts";

export type StoredPod = Omit<VolumePod, "volume" | "live">;

export interface StoredRecord {
  source: string;
  name: string;
  stage?: Stage;
  pods: StoredPod[];
}

interface Published {
  version: number;
  proxy: string;
  target: string;
  volumeId: string;
  mountGroup: string;
  state: "publishing" | "held" | "remounting" | "sweeping" | "published";
  plan: PodPlan;
  since?: number;
  view?: View;
  hasOwnView?: boolean;
  capabilities?: string;
  mapped?: boolean;
}

function fromPublished(file: Published): StoredRecord | undefined {
  const { version, proxy, target, volumeId, mountGroup, view, capabilities } = file;
  if ((version !== 1 && version !== 2) || !file.plan?.request) return undefined;
  // Version 1 kept the fast starts beside the request, and had no times.
  const { request, pod, ...start } = file.plan as PodPlan & PodStart;
  const plan = version === 1 ? { request, pod, start } : file.plan;
  const since = file.since ?? (file.state === "sweeping" || file.state === "published" ? 0 : undefined);
  const state: PodState =
    since === undefined ? { is: "held" } : { is: file.state === "published" ? "running" : "ahead", since };
  const mount = {
    view,
    hasOwnView: file.hasOwnView ?? file.mapped,
    isRemounting: file.state === "remounting",
  };
  return {
    source: proxy,
    name: volumeId,
    pods: [{ id: target, state, plan, mountGroup, capabilities, ...mount }],
  };
}

interface Staged {
  version: number;
  proxy: string;
  target: string;
  state: "remounting" | "staged";
  view?: View;
}

/** Such a file does not name its volume. The volume's worker claims the stage by its path. */
function fromStaged({ version, proxy, target, state, view }: Staged): StoredRecord | undefined {
  const stage = { path: target, mountPoint: target, view, isRemounting: state === "remounting" };
  return version === 1 && view ? { source: proxy, name: `stage ${target}`, stage, pods: [] } : undefined;
}

export const recordFormat = { directory: "records", version: 1 };

const fromCurrent = (file: StoredRecord & { version: number }): StoredRecord | undefined =>
  file.version === recordFormat.version && file.pods.every(({ plan, state }) => plan.request.path && state.is)
    ? file
    : undefined;

/** By directory. Each gives nothing, or throws, for a file that is damaged or of a later version. */
export const readers: Record<string, (file: never) => StoredRecord | undefined> = {
  published: fromPublished,
  staged: fromStaged,
  [recordFormat.directory]: fromCurrent,
};
