// The planner, as a table. Each row changes a volume that is prepared for group 2000, or the pod that asks for it.
// The mutation tests read it too, outside vitest, so it has matchers of its own.
import { formatMark, parseMark } from "../../src/core/prepare/mark-format.ts";
import { plan } from "../../src/core/prepare/plan.ts";

const such = (holds) => ({ asymmetricMatch: holds, toAsymmetricMatcher: () => `${holds}` });

const label = "system_u:object_r:container_file_t:s0:c1";
const otherLabel = "system_u:object_r:container_file_t:s0:c2";
const mapped = { group: { onDisk: 2000, shown: 3000 } };
const neighbour = { name: "default/old", group: 2000, users: [1001], since: 5 };

export function planOf({
  root = {},
  mount = {},
  mark = "",
  lastMapping,
  want = {},
  start = {},
  pod = {},
  ...pods
}) {
  const desired = { group: 2000, policy: "on-root-mismatch", modes: "kubelet", exclude: [], ...want };
  return plan(
    {
      now: 1000,
      root: { uid: 0, gid: 2000, mode: 0o2775, isDirectory: true, ...root },
      mount: { storage: "block", isReplaceable: true, takesLabels: true, takesContext: true, ...mount },
      marks: mark ? [parseMark(mark)] : [],
      marksAbove: [],
      lastMapping,
      podMounts: [],
    },
    desired,
    {
      occasion: "start",
      served: [{ group: desired.group, users: [1000], ...pod }],
      others: [],
      start: { idmap: "off", ...start },
      ...pods,
    },
  );
}

const skip = { action: "skip" };
const walk = (whyNotFaster, more = {}) => ({ action: "walk", whyNotFaster, headStartMs: undefined, ...more });
const always = { policy: "always" };
const headStart = { backgroundAfterSeconds: 2 };
const toMap = { occasion: "stage", want: { group: 3000 }, start: { idmap: "group" } };
const onMapping = {
  root: { gid: 3000 },
  mount: { isMapped: true },
  lastMapping: mapped,
  view: { mapping: mapped },
};
const underContext = { mount: { context: label }, view: { context: label } };

export const rows = [
  ["whose root matches", {}, skip],
  ["under Always", { want: always }, walk("no-head-start", { dropsSetgid: false })],
  [
    "under Always, with a head start",
    { want: always, start: headStart },
    walk("policy-always", { headStartMs: 2000, passes: [{ pods: { users: [1000] } }] }),
  ],
  [
    "whose driver has reset the root's mode",
    { root: { mode: 0o755 }, start: headStart },
    walk("root-differs", { headStartMs: 2000, rootBits: 0o2020 }),
  ],
  [
    "of another group",
    { want: { group: 3000 }, start: headStart },
    walk("idmap-off", { during: { setgidRemoved: true, group: 3000 } }),
  ],
  ["with an interrupted walk", { mark: "v3:ownership,group", start: headStart }, walk("interrupted")],
  ["with a mark of a later version", { mark: "v9:whatever" }, walk("interrupted")],
  [
    "whose walk kubelet has finished",
    { mark: "v3:ownership,group;group=2000;unsettled" },
    { action: "skip", mark: {} },
  ],
  [
    "that kubelet has given to another group since",
    { mark: "v3:ownership=sweep,group=sweep@7;group=3000" },
    skip,
  ],
  [
    "with a sweep owed",
    { mark: "v3:ownership=sweep,group=sweep@7;users=1001;group=2000" },
    walk("no-head-start", { passes: [{ pods: { since: 7, users: [1000, 1001] } }] }),
  ],
  [
    "with leftovers",
    { mark: 'v3:ownership=leftovers,group=leftovers;group=2000;left=[["key",0,0,256]]' },
    walk("no-head-start", { passes: [{ leftovers: [["key", 0, 0, 0o400]] }] }),
  ],
  [
    "with leftovers, published again",
    { occasion: "republish", mark: "v3:ownership=leftovers,group=leftovers" },
    skip,
  ],
  [
    "published again under Always",
    { occasion: "republish", want: always, pod: { since: 9 } },
    walk("no-head-start", { passes: [{ pods: { since: 9, areRunning: true } }] }),
  ],
  ...[
    ["that kubelet gave its group", false, undefined],
    ["that started without its group", true, 9],
  ].map(([which, kubeletNeverWalks, since]) => [
    `of another group, under a running pod ${which}`,
    { occasion: "republish", want: { group: 3000 }, pod: { since: 9, kubeletNeverWalks } },
    { action: "walk", passes: [such((pass) => pass.pods.since === since)] },
  ]),
  [
    "published again after another pod took it",
    { occasion: "republish", want: { group: 3000 }, others: [neighbour] },
    skip,
  ],
  [
    "with another label",
    { root: { label: otherLabel }, want: { label }, start: headStart },
    walk("root-differs", { decisions: { ownership: "root-matches", label: "walk" } }),
  ],

  [
    "staged for another group",
    toMap,
    { action: "map", mapping: mapped, mark: { parts: { ownership: "sweep" } } },
  ],
  [
    "staged for the last mapping's group",
    { ...toMap, lastMapping: mapped },
    { action: "map", mapping: mapped },
  ],
  [
    "staged for a pod with no group",
    { ...toMap, want: { group: undefined, modes: "keep" }, lastMapping: mapped },
    { action: "map", mapping: mapped, isForced: true },
  ],
  [
    "staged for the last mapping's group and another user",
    {
      ...toMap,
      start: { idmap: "group" },
      lastMapping: { ...mapped, owner: { onDisk: 999, shown: 1001 } },
    },
    { action: "map", mapping: mapped, mark: such((mark) => !formatMark(mark)) },
  ],
  ...[
    ["was", ";owner=1001", 1001],
    ["was not", "", undefined],
  ].map(([was, owner, except]) => [
    `whose interrupted walk ${was} giving its files to the pod's user`,
    {
      root: { mode: 0o775 },
      mark: `v3:ownership,group;group=3000${owner};unsettled`,
      want: { group: 3000 },
      start: { idmap: "group-and-owner", runAsUser: 1001 },
    },
    { action: "sample-owners", except },
  ]),
  [
    "staged for the group on disk",
    { ...toMap, ...onMapping, want: {} },
    { action: "remount", change: "mapping" },
  ],
  ["staged while another pod has it", { ...toMap, others: [neighbour] }, skip],
  [
    "published for a second group",
    { ...toMap, occasion: "start", others: [neighbour] },
    { action: "map", mapping: mapped },
  ],
  ["published with no stage", { ...toMap, occasion: "start" }, walk("not-staged")],
  [
    "published with no stage, for its only pod",
    { ...toMap, occasion: "start", start: { idmap: "group", isOnlyTarget: true } },
    { action: "map" },
  ],
  [
    "on NFS",
    { ...toMap, occasion: "start", mount: { storage: "nfs" } },
    walk("mapping-failed", { marksFirst: true }),
  ],
  ["with a named ACL entry", { ...toMap, occasion: "start", root: { hasNamedAcl: true } }, walk("named-acl")],
  [
    "mapped, with its sweep owed",
    { ...toMap, ...onMapping, occasion: "start", mark: "v3:ownership=sweep,group=sweep@7;group=2000" },
    walk("sweep-unfinished", { headStartMs: 0, mapping: mapped }),
  ],
  [
    "mapped for a pod that has gone, and published for the last pod's group",
    { ...toMap, ...onMapping, occasion: "start", want: {}, lastMapping: undefined },
    { action: "remount", change: "mapping" },
  ],
  [
    "with a sweep owed, labelled for a pod with no group",
    {
      root: { label: otherLabel },
      want: { group: undefined, modes: "keep", label },
      mark: "v3:ownership=sweep,group=sweep@7;users=1001;group=2000",
    },
    {
      action: "walk",
      passes: [{ group: 2000, modes: "kubelet", label, pods: { since: 7 } }],
      during: { pods: { users: [1000, 1001] } },
    },
  ],
  [
    "mapped, for a pod in a user namespace",
    { ...toMap, ...onMapping, start: { idmap: "group", inUserNamespace: true }, others: [neighbour] },
    { action: "wait", problem: such((text) => text.includes("pod default/old")) },
  ],
  [
    "whose mapping goes, for the same group",
    { want: { group: 3000 }, start: { idmap: "group", inUserNamespace: true }, lastMapping: mapped },
    walk("user-namespace", { passes: [{ group: 3000, replacesGroup: 2000 }] }),
  ],

  [
    "staged for a level",
    { occasion: "stage", start: { context: label } },
    { action: "remount", context: label },
  ],
  [
    "under the pod's context",
    { ...underContext, want: { label }, start: { context: label } },
    { action: "skip", decisions: { label: "context-mount" } },
  ],
  [
    "under another level's context",
    { ...underContext, occasion: "stage", start: { context: otherLabel } },
    { action: "remount", context: otherLabel },
  ],
  [
    "under a context that a running pod needs",
    { ...underContext, occasion: "stage", start: { context: otherLabel }, others: [neighbour] },
    { action: "wait" },
  ],
  [
    "under the driver's own context",
    { mount: { context: label }, occasion: "stage", start: { context: otherLabel } },
    skip,
  ],
  [
    "whose context could not be set",
    { want: { label }, start: { context: label }, failed: ["context"] },
    walk("root-differs", { decisions: { label: "walk" } }),
  ],
];
