// `modes: needed`. What each entry then gets is tested in test/nri/needed.test.ts.
import {
  containers,
  headStart,
  leftoversListed,
  neighbour,
  type Row,
  skip,
  stranger,
  walk,
} from "./table.ts";

const needed = { modes: "needed" };
const app = containers({ uid: 1000 });
/** The root has the pod's group, and kubelet's bits. */
const prepared = { want: needed, pod: app };
const fresh = { ...prepared, root: { gid: 0, mode: 0o755 } };
const ownRoot = { ...prepared, root: { uid: 1000, gid: 1000, mode: 0o700 } };
const rival = { ...neighbour, group: 3000, ...containers({ uid: 1001, groups: [3000] }) };
const order = (pass) => ({ passes: [pass] });
const keeps = (...keptGroups) => order({ keptGroups });

/** What the walk of a row puts on record, as text, is the `keptRoot` of a later row. */
const servedAs = (keptRoot, keptGroups = []) => ({
  served: { group: 2000, keptGroups, keptRoot: JSON.stringify(keptRoot) },
});
const ofOwnRoot = servedAs([null, [1000], 1000]);

export const neededRows: Row[] = [
  ["under needed, with kubelet's root", prepared, { ...skip, note: undefined }],
  [
    "under needed, for its first pod",
    { ...fresh, start: headStart },
    walk("idmap-off", {
      whyNotSkipped: "root-differs",
      ...order({
        modes: "needed",
        group: 2000,
        users: [{ uid: 1000 }],
        otherUsers: [],
        keptGroups: [],
        leftovers: undefined,
      }),
      during: "v3:ownership,group",
      ...servedAs([null, [1000], 0, 0, 0o755, []]),
      ...{ isGroupFirst: true, groupAfter: undefined, note: undefined },
    }),
  ],
  [
    "under needed and Always",
    { ...prepared, want: { ...needed, policy: "always" }, start: headStart },
    walk("policy-always"),
  ],
  ["under needed, at the stage", { ...fresh, occasion: "stage" }, skip],
  ["under needed, with no sweep to take up", { ...fresh, occasion: "resume" }, skip],
  [
    "under needed, for root alone",
    { ...fresh, pod: containers({ uid: 0 }), others: [{ ...rival, group: 0 }] },
    { ...skip, note: undefined },
  ],
  [
    "under needed, for root and other users",
    { ...fresh, pod: containers({ uid: 1001 }, { uid: 0 }, { uid: 1002, writes: false }) },
    {
      ...order({ users: [{ uid: 1001 }, { uid: 0 }], otherUsers: [{ uid: 1002 }] }),
      ...servedAs([null, [0, 1001], 0, 0, 0o755, [1002]]),
    },
  ],
  [
    "under needed, for a pod that could not be read",
    { ...fresh, pod: {} },
    {
      ...order({ users: [{ uid: undefined, groups: [2000] }] }),
      ...servedAs([null, [null], 0, 0, 0o755, []]),
    },
  ],
  ["under needed, for a read-only pod that could not be read", { ...fresh, pod: { users: [] } }, skip],
  [
    "under needed, beside a stranger",
    { ...fresh, others: [stranger] },
    order({ otherUsers: [{ uid: undefined, groups: [] }], keptGroups: [] }),
  ],
  ...[
    [
      { uid: 1001, groups: [7], lacksPrimaryGroup: true },
      [
        [7, 1001],
        [7, 0],
      ],
    ],
    [{ uid: 1001, groups: [7] }, [[7]]],
    [{ uid: 0, groups: [7], lacksPrimaryGroup: true }, [[7]]],
  ].map(
    ([user, lists]): Row => [
      `under needed, beside a container of ${JSON.stringify(user)}`,
      { ...fresh, others: [{ ...neighbour, ...containers(user) }] },
      order({ otherUsers: lists.map((groups) => ({ groups })) }),
    ],
  ),

  ["under needed, whose root is the pod's own", ownRoot, { action: "walk", ...ofOwnRoot }],
  ["under needed, whose root may be the pod's own", { ...ownRoot, pod: {} }, servedAs([null, [null], 1000])],
  [
    "under needed, whose root is another user's",
    { ...ownRoot, pod: containers({ uid: 1001 }) },
    servedAs([null, [1001], 1000, 1000, 0o700, []]),
  ],
  ["under needed, whose own root the last walk left", { ...ownRoot, ...ofOwnRoot }, skip],
  [
    "under needed, whose own root the last walk left for another group",
    { ...ownRoot, ...ofOwnRoot, want: { ...needed, group: 3000 } },
    { action: "walk" },
  ],
  [
    "under needed, whose own root the last walk left for other users",
    { ...ownRoot, ...ofOwnRoot, pod: containers({ uid: 1000 }, { uid: 1001 }) },
    { action: "walk" },
  ],

  [
    "under needed, beside a pod of another group",
    { ...fresh, others: [rival, neighbour] },
    { ...keeps(3000), note: /group 3000 were left/ },
  ],
  [
    "under needed, beside a read-only pod of another group",
    { ...fresh, others: [{ ...rival, group: undefined, access: { ...rival.access, fsGroup: 3000 } }] },
    keeps(3000),
  ],
  [
    "under needed, beside a pod with no group",
    { ...fresh, others: [{ ...rival, group: undefined }] },
    keeps(),
  ],
  [
    "under needed, beside a stranger that kubelet has served",
    { ...fresh, root: { gid: 3000 }, others: [stranger] },
    keeps(3000),
  ],
  [
    "under needed, beside a stranger on a hostPath",
    { ...fresh, root: { gid: 3000 }, pod: { ...app, kubeletNeverWalks: true }, others: [stranger] },
    keeps(),
  ],
  [
    "under needed, skipped beside a pod of another group",
    { ...prepared, others: [rival] },
    { ...skip, note: undefined },
  ],
  [
    "under needed, skipped while another pod's group has the root",
    { ...ownRoot, ...ofOwnRoot, root: { uid: 1000, gid: 3000 }, others: [rival, { ...rival, group: 4000 }] },
    { ...skip, note: /3000 and 4000/ },
  ],
  [
    "under the usual modes, beside a pod of another group",
    { root: { gid: 3000 }, others: [rival] },
    { note: undefined },
  ],
  ...[
    ["has gone", { others: [rival] }, "walk"],
    ["still runs", { others: [rival, { ...rival, group: 4000 }] }, "skip"],
    ["has gone, published again", { occasion: "republish" }, "skip"],
  ].map(
    ([what, situation, action]): Row => [
      `under needed, last walked beside a pod that ${what}`,
      { ...prepared, ...servedAs(undefined, [3000, 4000]), ...situation },
      { action },
    ],
  ),

  [
    "under needed, with an interrupted walk",
    { ...prepared, mark: "v3:ownership,group,label", occasion: "republish" },
    walk("interrupted", { during: "v3:ownership,group,label" }),
  ],
  [
    "under needed, with leftovers",
    { ...prepared, mark: leftoversListed },
    order({ leftovers: [["key", 0, 0, 256]] }),
  ],
  [
    "under needed and Always, with leftovers",
    { ...prepared, want: { ...needed, policy: "always" }, mark: leftoversListed },
    order({ leftovers: undefined }),
  ],
  [
    "under needed, with leftovers, published again",
    { ...prepared, mark: leftoversListed, occasion: "republish" },
    skip,
  ],
];
