// Histories that once failed, or that chance seldom makes. Each is played with several timings.
import type { PodKind, Setting, Step } from "./history.ts";

const pod = (fsGroup: number | undefined, traits: Partial<PodKind> = {}): Step => ({
  does: "schedule",
  pod: { user: 1000, namesUser: true, fsGroup, policy: "OnRootMismatch", ...traits },
});
const restore = (mode: number, { at = 0, isDirectory = false, uid = 0, gid = 0 } = {}): Step => ({
  does: "restore",
  at,
  isDirectory,
  mode,
  uid,
  gid,
});
const files = (count: number, mode: number, uid: number, gid: number): Step[] =>
  Array.from({ length: count }, () => restore(mode, { uid, gid }));
const settle: Step = { does: "settle" };
const remove: Step = { does: "delete", pod: 0 };
const until = (what: "remount" | "write" | "start", calls = 0): Step => ({ does: "wait", for: what, calls });
const makesPrivateDirectory: Step = { does: "make", pod: 0, at: 0, isDirectory: true, mode: 0o600 };
const makesItPrivate: Step = { does: "chmod", pod: 0, at: 0, mode: 0o600 };
/** The pod starts and ends, and the volume is unstaged. */
const life = (step: Step, ...deeds: Step[]): Step[] => [step, settle, ...deeds, remove, settle];

export const cases: Record<string, { setting: Partial<Setting>; steps: Step[] }> = {
  "the daemon dies while it replaces a stage that a rollout has kept": {
    setting: { idmap: "group" },
    steps: [pod(2000), settle, remove, pod(3000), until("remount"), { does: "kill daemon" }, settle],
  },
  "an unpublish passes the daemon by, and a pod with hostUsers: false follows": {
    setting: { idmap: "group" },
    steps: [
      ...life(pod(2000)),
      pod(3000),
      settle,
      { does: "restart driver" },
      remove,
      settle,
      pod(3000, { inUserNamespace: true }),
      settle,
    ],
  },
  "an unstage overtakes a stage that still looks for its pod": {
    setting: { idmap: "group", msForDriver: 200, msForMount: 200 },
    steps: [
      ...life(pod(2000)),
      pod(3000),
      { does: "wait", calls: 6 },
      remove,
      { does: "restart kubelet" },
      settle,
    ],
  },
  "kubelet starts a pod of the group on disk, on a volume that was once mapped": {
    setting: { idmap: "group" },
    steps: [
      ...life(pod(2000)),
      ...life(pod(3000)),
      { does: "kill daemon" },
      pod(2000),
      settle,
      makesPrivateDirectory,
      { does: "start daemon" },
      settle,
      remove,
      settle,
      pod(2000, { user: 1001 }),
      settle,
    ],
  },
  "a pod of another user and policy Always follows on a stage whose owner is mapped": {
    setting: { idmap: "group-and-owner" },
    steps: [
      ...life(pod(2000, { user: 999 }), makesPrivateDirectory, makesItPrivate),
      pod(3000),
      settle,
      pod(3000, { user: 1001, policy: "Always" }),
      settle,
    ],
  },
  "only the fsGroup goes back to the one on disk, after the owner was mapped": {
    setting: { idmap: "group-and-owner" },
    steps: [
      ...life(pod(2000, { user: 999 }), makesPrivateDirectory),
      ...life(pod(3000), makesPrivateDirectory),
      pod(2000),
      settle,
    ],
  },
  "the daemon restarts during a sweep over leftovers": {
    setting: { headStart: 0, msForEachEntry: 150 },
    steps: [
      restore(0o600),
      { does: "make immutable", at: 0 },
      ...life(pod(2000)),
      { does: "heal" },
      pod(2000),
      until("start"),
      { does: "restart daemon" },
      settle,
    ],
  },
  "the runtime relabels during the sweep behind a pod that names no user": {
    setting: { idmap: "group", labelBy: "walk", msForEachEntry: 150 },
    steps: [
      ...life(pod(2000, { level: "s0:c1" }), {
        does: "make",
        pod: 0,
        at: 0,
        isDirectory: false,
        mode: 0o644,
      }),
      pod(3000, { user: 1001, namesUser: false }),
      until("start"),
      settle,
      remove,
      settle,
      pod(3000, { user: 1001, namesUser: false }),
      settle,
    ],
  },
  "a stage lies outside allowedPaths": {
    setting: { idmap: "group", forbidsPaths: true },
    steps: [{ does: "kill daemon" }, ...life(pod(2000)), { does: "start daemon" }, settle, pod(3000), settle],
  },
  "kubelet's own walk has failed, and volready serves the pod's next try": {
    setting: {},
    steps: [
      restore(0o600, { isDirectory: true }),
      pod(2000),
      settle,
      { does: "reload", to: { passthrough: true } },
      { does: "break listing", at: 0 },
      pod(3000),
      settle,
    ],
  },
  "a pod that sets no group is labelled while another's sweep is owed": {
    setting: { headStart: 0, labelBy: "walk", msForEachEntry: 150 },
    steps: [
      ...life(pod(2000, { level: "s0:c1" }), restore(0o644, { uid: 1001, gid: 2000 })),
      pod(2000, { policy: "Always", level: "s0:c1" }),
      until("start"),
      pod(undefined, { user: 1001, otherGroup: 2000, level: "s0:c1" }),
      settle,
    ],
  },
  "a pod with hostUsers: false waits beside a pod that has left the stage's mapping": {
    setting: { idmap: "group" },
    steps: [
      ...life(pod(2000)),
      pod(3000),
      settle,
      pod(2000),
      settle,
      pod(3000, { inUserNamespace: true }),
      settle,
    ],
  },
  "a change of group is cut short, and the former group comes back": {
    setting: { headStart: 0, msForEachEntry: 150 },
    steps: [
      ...files(3, 0o660, 0, 0),
      ...life(pod(2000)),
      pod(3000),
      until("write"),
      remove,
      settle,
      pod(2000),
      until("start"),
    ],
  },
  "the head start meets entries of another group": {
    setting: { headStart: 0.2 },
    steps: [...life(pod(2000)), ...files(8, 0o644, 0, 3000), pod(2000, { policy: "Always" }), settle],
  },
  "a pod of another user starts during the head start, and then makes a file private": {
    setting: { headStart: 0.5, msForEachEntry: 150 },
    steps: [
      ...life(pod(2000)),
      ...files(8, 0o644, 1001, 2000),
      pod(2000, { policy: "Always" }),
      until("write"),
      pod(undefined, { user: 1001, otherGroup: 2000 }),
      until("start"),
      until("start"),
      { does: "chmod", pod: 1, at: 0, mode: 0o600 },
      settle,
    ],
  },
  "a directory's listing keeps failing": {
    setting: {},
    steps: [
      restore(0o644, { isDirectory: true }),
      restore(0o600, { at: 1 }),
      { does: "break listing", at: 0 },
      pod(2000),
      settle,
    ],
  },
};
