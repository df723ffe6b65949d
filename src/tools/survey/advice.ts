// One verdict for each claim: what it waits, what it would wait, whether fast starts are safe, and what it needs.
import { roughly } from "../../platform/util/format.ts";
import {
  closedEntries,
  containersOf,
  foreignEntries,
  named,
  openedWhereNeeded,
  privateEntries,
} from "./access.ts";
import {
  type Advice,
  byClaim,
  type Claim,
  isWalkedByKubelet,
  needsNri,
  rootMatches,
  type SurveyedVolume,
  waitOf,
  worstWaitFirst,
} from "./volume.ts";

/** What one question about a claim adds to its advice. */
type Finding = Partial<Omit<Advice, "verdict">> & { says: string };

/** A shorter wait is lost among those for the volume's attachment and the image, and within the estimate's error. */
const longWaitSeconds = 5;
/** That of the chart's `fastStarts`. It is advised only in place of a wait of over `shortWaitSeconds`. */
const headStartSeconds = 0.5;
const shortWaitSeconds = 2;

const about = (seconds: number): string => (seconds < 1 ? "under a second" : `about ${roughly(seconds)}`);
const isSlow = (volume: SurveyedVolume): boolean =>
  isWalkedByKubelet(volume) && (volume.kubeletSeconds ?? 0) >= longWaitSeconds;

/** A change of group is bound by the filesystem's journal, so kubelet's time is the safe estimate for it. */
function ownWaitOf(volume: SurveyedVolume): number {
  const { strategy, scanSeconds, walkSeconds = 0, kubeletSeconds } = volume;
  if (strategy === "none" || strategy === "skipped") return 0;
  const most = kubeletSeconds ?? 0;
  return strategy !== "kubelet" && rootMatches(volume) ? Math.min(scanSeconds ?? walkSeconds, most) : most;
}

function ofWait([volume]: Claim): Finding {
  const { strategy, kubeletSeconds } = volume;
  const kubelet = about(kubeletSeconds ?? 0);
  if (strategy === "none") return { says: "It waits for no walk, since no fsGroup applies to it." };
  if (strategy === "skipped") {
    const regroup = `A new fsGroup would cost one walk, of ${kubelet}.`;
    return { says: `It waits for no walk: its pod has OnRootMismatch, and its root matches. ${regroup}` };
  }
  const today = `Today it waits ${kubelet} for kubelet's walk.`;
  if (strategy === "kubelet")
    return { says: `${today} volready cannot take over the walk of a local volume.` };
  const byDefault = rootMatches(volume)
    ? `By default it would be ${strategy}, and wait ${about(ownWaitOf(volume))}.`
    : "Its root lacks the pod's group or kubelet's mode, so by default it would be walked in parallel, in up to that time.";
  return { gains: isSlow(volume), says: `${today} ${byDefault}` };
}

/** Fast starts and OnRootMismatch both let a pod start on the entries as they are. This says what is wrong with those. */
function whyRootMisleads(claim: Claim): string | undefined {
  const groups = new Set(claim.flatMap(({ fsGroup, readOnly }) => (readOnly ? [] : (fsGroup ?? []))));
  if (groups.size > 1) return `its pods have different fsGroups (${[...groups].join(", ")})`;
  const foreign = foreignEntries(claim);
  if (foreign.length > 0) return `it holds files of another group (${named(foreign)})`;
  const closed = closedEntries(claim).filter(({ example }) => example !== ".");
  return closed.length > 0 ? `it holds files that one of its users cannot use (${named(closed)})` : undefined;
}

function ofFastStarts(claim: Claim): Finding | undefined {
  const [volume] = claim;
  if (volume.source !== "csi" || volume.strategy === "none") return undefined;
  const obstacle = whyRootMisleads(claim);
  if (obstacle) {
    const harm = "The pod could start before the walk has opened every file to it.";
    return { fastStartsAreSafe: false, says: `Fast starts are unsafe for it: ${obstacle}. ${harm}` };
  }
  const read = volume.estimated ? "every file that was read" : "every file";
  const unmapped = claim.some(({ mappingRisk }) => mappingRisk) ? ", but only with idmap off" : "";
  const safe = `Fast starts are safe for it${unmapped}: ${read} has the pod's group, and is open to its users.`;
  const isNeeded = isSlow(volume) && rootMatches(volume) && ownWaitOf(volume) > shortWaitSeconds;
  if (!isNeeded || !volume.pod?.claim) return { fastStartsAreSafe: true, says: safe };
  return {
    fastStartsAreSafe: true,
    settings: { backgroundAfterSeconds: headStartSeconds },
    says: `${safe} With backgroundAfterSeconds it would wait ${headStartSeconds} s.`,
  };
}

function ofPolicy(claim: Claim): Finding | undefined {
  const [volume] = claim;
  if (!isSlow(volume) || !rootMatches(volume)) return undefined;
  const obstacle = whyRootMisleads(claim);
  if (!obstacle) {
    return {
      says: "The cheapest cure needs no volready: set fsGroupChangePolicy: OnRootMismatch in its pod.",
    };
  }
  const caveat = `fsGroupChangePolicy: OnRootMismatch would spare the walk, but ${obstacle}, which only a walk mends.`;
  return volume.source === "local" ? { says: caveat } : undefined;
}

/** keep-private closes a user's entries to every other user, so it is advised only where there is no other. */
function ofPrivateEntries(claim: Claim): Finding | undefined {
  const [volume] = claim;
  const all = privateEntries(claim);
  if (all.length === 0 || !claim.some(isWalkedByKubelet)) return undefined;
  const uids = new Set(containersOf(claim).map(({ uid }) => uid));
  // Root can use any entry.
  const users = [...uids].filter((uid) => uid !== 0);
  const own = all.filter(({ uid }) => users.includes(uid));
  const widened = `kubelet's walk widens private entries (${named(own.length > 0 ? own : all)}), which PostgreSQL and sshd refuse.`;
  if (volume.source === "local") return { says: `${widened} OnRootMismatch in its pod would spare them.` };
  if (uids.has(undefined)) {
    return {
      says: `${widened} To learn whether keep-private is safe, give its pod a runAsUser and survey again.`,
    };
  }
  // Beside a root container, root's entries would stay private too, and perhaps a stranger's.
  if (users.length > 1 || (uids.has(0) && closedEntries(claim).length > 0)) {
    return { says: `${widened} keep-private is unsafe, since several users share the claim.` };
  }
  if (own.length > 0 && volume.pod?.claim) {
    const says = `${widened} They belong to its only user, so it needs modes: keep-private.`;
    return { gains: true, settings: { modes: "keep-private" }, says };
  }
  if (users.length === 0) return { says: `${widened} Its pod is root, and could do without an fsGroup.` };
  const cure = "If the program must own them, set owner: pod together with modes: keep-private.";
  return { says: `${widened} They are another user's, so the pod needs that. ${cure}` };
}

function ofLabel([{ relabelSeconds = 0, labelByMount, whyNotByMount }]: Claim): Finding | undefined {
  if (labelByMount === undefined) return undefined;
  const today = `At each start it waits ${about(relabelSeconds)} for the runtime's SELinux relabel.`;
  if (!labelByMount) return { says: `${today} It cannot be labelled by mount: ${whyNotByMount}.` };
  if (relabelSeconds < longWaitSeconds) return { says: today };
  return { gains: true, needsLabelByMount: true, says: `${today} labelBy: mount would end that wait.` };
}

/** For a hostPath or NFS claim, the gain is access and not time. */
function ofVolumeWithoutDriver(claim: Claim): Finding {
  const [volume] = claim;
  const today = "It waits for no walk, since kubelet gives this kind of volume no fsGroup.";
  const served = claim.filter(({ strategy, fsGroup }) => strategy !== "none" && fsGroup !== undefined);
  if (served.length === 0)
    return { says: `${today} Nor would volready, without a storage class and a pod that has one.` };
  const writers = containersOf(served).filter(({ writes }) => writes);
  const closed = openedWhereNeeded(claim, writers);
  if (closed.length === 0) return { says: `${today} Nothing that was read needs to be opened for its pod.` };
  // A container that names no user is most often root, which needs nothing.
  const known = writers.filter(({ uid }) => uid !== undefined);
  if (closedEntries(claim, known).length === 0) {
    const cure = "If it is not root, give it a runAsUser and survey again.";
    return { says: `${today} Its pod names no user, and only root can write ${named(closed)}. ${cure}` };
  }
  const problem = `${today} Its pod cannot write ${named(closed)}.`;
  const unless = volume.source === "nfs" ? ", unless the export squashes root" : "";
  const walk = `walk, of up to ${roughly(Math.max(volume.kubeletSeconds ?? 0, 1))}${unless}`;
  if (!rootMatches(volume)) {
    const says = `${problem} By default volready would mend that in one ${walk}.`;
    return { gains: true, defaultWaitSeconds: ownWaitOf(volume), says };
  }
  const cure = `it needs policy: always, which mends that in a ${walk}. Remove it after one start.`;
  return { gains: true, settings: { policy: "always" }, says: `${problem} Since its root matches, ${cure}` };
}

function adviceFor(claim: Claim): Advice | undefined {
  const [volume] = claim;
  if (volume.problem) return undefined;
  const questions = needsNri(volume)
    ? [ofVolumeWithoutDriver]
    : [ofWait, ofPolicy, ofFastStarts, ofPrivateEntries, ofLabel];
  const advice: Advice = {
    gains: false,
    waitSeconds: waitOf(volume),
    defaultWaitSeconds: needsNri(volume) ? 0 : ownWaitOf(volume) + (volume.relabelSeconds ?? 0),
    settings: {},
    verdict: [],
  };
  for (const { says, gains, settings, ...facts } of questions.flatMap((ask) => ask(claim) ?? [])) {
    Object.assign(advice, facts);
    Object.assign(advice.settings, settings);
    advice.gains ||= gains === true;
    advice.verdict.push(says);
  }
  if (!advice.gains) advice.verdict.push("It has nothing to gain from volready.");
  return advice;
}

/** Puts the worst wait first. A claim's advice is for the pod that waits longest, and is safe for all its pods. */
export function withAdvice(volumes: SurveyedVolume[]): SurveyedVolume[] {
  const rows = byClaim(worstWaitFirst(volumes)).flatMap((claim) => {
    // A pod on whose node the volume could not be read still counts as one of its users.
    claim.sort((a, b) => Number(Boolean(a.problem)) - Number(Boolean(b.problem)));
    const advice = adviceFor(claim);
    const hasHeadStart = advice?.settings.backgroundAfterSeconds !== undefined;
    return claim.map(({ classes: _, ...row }): SurveyedVolume => {
      const isSwept = hasHeadStart && isWalkedByKubelet(row) && rootMatches(row);
      return { ...row, strategy: isSwept ? "swept" : row.strategy, advice };
    });
  });
  return worstWaitFirst(rows);
}
