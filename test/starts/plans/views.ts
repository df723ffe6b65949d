// ID mappings: when one is made, kept or taken away, and the walk that stands in for one.
import {
  always,
  headStart,
  label,
  leftoversListed,
  mapped,
  neighbour,
  noGroup,
  otherLabel,
  type Row,
  skip,
  stranger,
  sweepOwed,
  through,
  walk,
  withOwner,
} from "./table.ts";

const other = { group: 3000 };
const ofGroup = { idmap: "group" };
const ofBoth = { idmap: "group-and-owner", runAsUser: 1000 };
const inNamespace = { ...ofGroup, inUserNamespace: true };
const staged = { occasion: "stage", want: other, start: ofGroup };
const alone = { want: other, start: { ...ofGroup, isOnlyTarget: true } };
const aloneWithOwner = { want: other, start: { ...ofBoth, isOnlyTarget: true } };
const peer = { ...neighbour, group: 3000, ownView: 3000 };
const unmap = { action: "remount", change: "mapping" };
const sample = { action: "sample-owners" };
const map = (mapping, more = {}) => ({ action: "map", mapping: { owner: undefined, ...mapping }, ...more });
const ending = { want: other, start: inNamespace, lastMapping: mapped };
const regroups = { group: 3000, replacesGroup: 2000, modes: undefined };
const widens = { passes: [{ group: 3000, replacesGroup: undefined, modes: "kubelet" }] };
const swapsOwner = { owner: 1000, replacesOwner: 999 };
const halfRegrouped = { root: { mode: 0o775 }, mark: "v3:ownership,group;group=3000;unsettled" };

const making: Row[] = [
  [
    "staged for another group",
    staged,
    map(mapped, { mark: "v3:ownership=sweep,group=sweep@1000;users=1000;group=2000", isForced: false }),
  ],
  [
    "staged for the last mapping's group",
    { ...staged, lastMapping: mapped },
    map(mapped, { mark: undefined }),
  ],
  [
    "staged for the last mapping's group, with an interrupted walk",
    { ...staged, lastMapping: mapped, mark: "v3:ownership,group" },
    map(mapped),
  ],
  [
    "staged for a pod with no group",
    { ...staged, want: noGroup, lastMapping: mapped },
    map(mapped, { isForced: true }),
  ],
  [
    "staged for a pod with no group, whose disk has changed hands",
    { ...staged, want: noGroup, lastMapping: mapped, root: { gid: 4000 } },
    skip,
  ],
  ["published for a pod with no group", { want: noGroup, start: ofGroup, lastMapping: mapped }, map(mapped)],
  ["staged while another pod has it", { ...staged, others: [neighbour] }, skip],
  [
    "published for a second group",
    { want: other, start: ofGroup, others: [neighbour] },
    map(mapped, { isForced: false }),
  ],
  [
    "published beside a pod that maps the same group",
    { want: other, lastMapping: mapped, others: [peer] },
    map(mapped, { isForced: true }),
  ],
  [
    "published beside a stranger that may map the same group",
    { want: other, lastMapping: mapped, others: [stranger] },
    map(mapped, { isForced: true }),
  ],
  [
    "published beside a pod of the group on disk, with idmap off",
    { want: other, lastMapping: mapped, others: [neighbour] },
    walk("idmap-off"),
  ],
  [
    "published beside a pod that maps the same group, with an interrupted walk",
    { want: other, others: [peer], mark: "v3:ownership,group" },
    map(mapped, { mark: "v3:ownership,group@1000;users=1000,1001;group=2000" }),
  ],
  ["published with no stage, for its only pod", alone, map(mapped)],
  [
    "whose root a driver has reset since its last mapping",
    { ...alone, want: { group: 4000 }, root: { mode: 0o755 }, lastMapping: mapped },
    { action: "map" },
  ],
  ["that has its label", { ...alone, want: { ...other, label }, root: { label } }, map(mapped)],
  [
    "that takes no label",
    { ...alone, want: { ...other, label }, mount: { takesLabels: false } },
    map(mapped),
  ],
  [
    "with an interrupted label that is not asked for",
    { ...alone, mark: "v3:label", root: { label } },
    map(mapped),
  ],
  [
    "mapped read-only for the last mapping's group",
    { ...alone, mount: { isReadOnly: true }, lastMapping: mapped },
    map(mapped),
  ],
  ...[
    ["not-staged", { start: ofGroup }],
    [
      "not-staged",
      {
        start: ofGroup,
        others: [
          { ...neighbour, group: undefined },
          { ...neighbour, group: 3000 },
        ],
      },
    ],
    ["idmap-unavailable", { start: { ...alone.start, idmapUnavailable: true } }],
    ["mapping-failed", { mount: { storage: "nfs" } }],
    ["mapping-failed", { failed: ["mapping"] }],
    ["mapping-failed", { mount: { isReadOnly: true } }],
    ["not-a-mount", { mount: { isReplaceable: false } }],
    ["id-zero", { root: { gid: 0 }, others: [peer] }],
    ["id-zero", { want: { group: 0 }, others: [{ ...peer, ownView: 0 }] }],
    ["named-acl", { root: { hasNamedAcl: true } }],
    ["interrupted", { mark: "v3:ownership,group" }],
    ["interrupted", { mark: "v3:label", want: { ...other, label }, root: { label } }],
    ["interrupted", { ...halfRegrouped, lastMapping: mapped }],
    ["interrupted", { ...halfRegrouped, others: [peer] }],
    ["leftovers", { mark: leftoversListed }],
    ["root-unprepared", { root: { mode: 0o755 } }],
    ["needs-relabel", { want: { ...other, label }, root: { label: otherLabel } }],
    ["needs-owner", { want: { ...other, owner: 1000 }, root: { uid: 999 } }],
    ["needs-owner", { ...aloneWithOwner, want: { ...other, owner: 1000 } }],
    ["needs-owner", { ...aloneWithOwner, want: { ...other, owner: 0 }, root: { uid: 999 } }],
    [
      "needs-owner",
      { ...aloneWithOwner, want: { ...other, owner: 1000 }, root: { uid: 999 }, others: [neighbour] },
    ],
  ].map(
    ([reason, situation]): Row => [
      `that is not mapped (${reason}): ${JSON.stringify(situation)}`,
      { ...alone, ...situation },
      walk(reason),
    ],
  ),
];

const owners: Row[] = [
  [
    "last mapped for a user, for a pod with no group",
    { ...staged, want: noGroup, lastMapping: withOwner },
    map(withOwner),
  ],
  ["whose owner is not known yet", aloneWithOwner, { ...sample, except: undefined }],
  ["of another user", { ...aloneWithOwner, usualOwner: 999 }, map(withOwner)],
  ["of the pod's user", { ...aloneWithOwner, usualOwner: 1000 }, map(mapped)],
  ["of nobody in particular", { ...aloneWithOwner, usualOwner: null }, map(mapped)],
  [
    "of nobody in particular, whose owners were swapped",
    {
      ...aloneWithOwner,
      want: { group: 4000 },
      pod: { users: [1002] },
      start: { ...aloneWithOwner.start, runAsUser: 1002 },
      usualOwner: null,
      lastMapping: withOwner,
    },
    { mapping: { owner: withOwner.owner } },
  ],
  [
    "whose root is another user's, under owner: pod",
    { ...aloneWithOwner, want: { ...other, owner: 1000 }, root: { uid: 999 } },
    map(withOwner),
  ],
  [
    "last mapped for the group alone, under owner: pod",
    {
      ...aloneWithOwner,
      start: { idmap: "group-and-owner", isOnlyTarget: true },
      want: { ...other, owner: 1000 },
      root: { uid: 999 },
      lastMapping: mapped,
    },
    map(withOwner, { mark: /owner=sweep/ }),
  ],
  [
    "last mapped for the pod's user and another group",
    { ...aloneWithOwner, want: { group: 4000 }, lastMapping: withOwner },
    { mapping: { owner: withOwner.owner } },
  ],
  [
    "last mapped for the pod's user, whose group is now the one on disk",
    { ...aloneWithOwner, want: {}, lastMapping: withOwner },
    map({ group: { onDisk: 2000, shown: 2000 }, owner: withOwner.owner }),
  ],
  [
    "last mapped for another user, and wanted with the group on disk",
    {
      want: {},
      start: { ...aloneWithOwner.start, runAsUser: 1002 },
      pod: { users: [1002] },
      lastMapping: withOwner,
    },
    { action: "walk", passes: [{ owner: undefined }] },
  ],
  [
    "last mapped for a user, for a pod that names none",
    { ...alone, start: { idmap: "group-and-owner", isOnlyTarget: true }, lastMapping: withOwner },
    map(withOwner, { mark: undefined }),
  ],
  [
    "last mapped for a user, and wanted with the group on disk by a pod that names none",
    { start: { idmap: "group-and-owner", isOnlyTarget: true }, lastMapping: withOwner },
    { action: "map", mapping: { owner: withOwner.owner } },
  ],
  [
    "last mapped for a user, beside another pod",
    { want: other, start: ofGroup, lastMapping: withOwner, others: [neighbour] },
    map(withOwner),
  ],
  [
    "staged for the last mapping's group and no user",
    { ...staged, lastMapping: withOwner, mark: sweepOwed },
    map(mapped, { mark: "v3:ownership=sweep,group=sweep@7;users=1000,1001;group=2000" }),
  ],
  ...[
    ["was", ";owner=1000", 1000],
    ["was not", "", undefined],
  ].map(
    ([was, owner, except]): Row => [
      `whose interrupted walk ${was} giving its files to the pod's user`,
      {
        root: { mode: 0o775 },
        mark: `v3:ownership,group;group=3000${owner};unsettled`,
        want: other,
        start: ofBoth,
      },
      { ...sample, except },
    ],
  ),
  ...[
    ["the same user", {}, skip],
    ["a pod that names no user", { start: { idmap: "group-and-owner" } }, skip],
    ["a pod that sets no group", { start: { ...ofBoth, runAsUser: 1002 }, want: noGroup }, skip],
    ["another user, beside a pod", { start: { ...ofBoth, runAsUser: 1002 }, others: [neighbour] }, skip],
    ["another user", { start: { ...ofBoth, runAsUser: 1002 } }, sample],
    ["another user, with a usual owner", { start: { ...ofBoth, runAsUser: 1002 }, usualOwner: 1000 }, unmap],
    ["another user, with no usual owner", { start: { ...ofBoth, runAsUser: 1002 }, usualOwner: null }, skip],
    ["the group that it shows by chance", { root: { gid: 2000 }, want: {} }, unmap],
  ].map(
    ([whom, situation, expected]): Row => [
      `whose stage swaps owners, staged for ${whom}`,
      { ...staged, ...through(withOwner), start: ofBoth, ...situation },
      expected,
    ],
  ),
  ...[
    ["alone", {}, "take-over"],
    ["beside a pod of the same user", { others: [{ ...peer, users: [1000] }] }, "take-over"],
    ["beside a pod that has another user too", { others: [{ ...peer, users: [1000, 1001] }] }, "kubelet"],
    ["beside a stranger", { others: [stranger] }, "kubelet"],
    ["for another user", { start: { ...ofBoth, runAsUser: 1002 } }, "kubelet"],
    ["for a request", { occasion: "request" }, "kubelet"],
  ].map(
    ([how, situation, modes]): Row => [
      `walked under Always through swapped owners, ${how}`,
      { ...through(withOwner), want: { ...other, ...always }, start: ofBoth, ...situation },
      {
        passes: [{ modes, users: modes === "kubelet" ? undefined : [{ uid: 1000, groups: [] }] }],
        lastMapping: undefined,
      },
    ],
  ),
];

const keeping: Row[] = [
  ["mapped for the pod", { ...alone, ...through(mapped) }, { ...skip, mapping: mapped }],
  [
    "mapped, for a request",
    { occasion: "request", ...through(mapped), view: undefined, want: other },
    { ...skip, mapping: undefined },
  ],
  ["mapped, with idmap turned off", { ...staged, ...through(mapped), start: {} }, unmap],
  [
    "mapped, with idmap turned off, that could not be unmapped",
    { ...staged, ...through(mapped), start: {}, failed: ["mapping"] },
    skip,
  ],
  ["mapped, staged for the group on disk", { ...staged, ...through(mapped), want: {} }, unmap],
  [
    "mapped, staged for a pod in a user namespace",
    { ...staged, ...through(mapped), start: inNamespace },
    unmap,
  ],
  [
    "mapped, for a pod in a user namespace beside another",
    { ...staged, ...through(mapped), start: inNamespace, others: [neighbour] },
    { action: "wait", problem: /pod default\/old/ },
  ],
  [
    "mapped for a pod that has gone, and published for the last pod's group",
    { ...through(mapped), start: ofGroup, lastMapping: undefined },
    unmap,
  ],
  [
    "mapped for another pod, with idmap turned off",
    { ...through(mapped), want: { group: 4000 }, others: [peer] },
    walk("idmap-off", {
      mapping: undefined,
      through: mapped,
      lastMapping: { replacement: undefined, when: "first" },
    }),
  ],
  [
    "mapped for another pod's user, with idmap turned off",
    { ...through(withOwner), want: { group: 4000 }, others: [peer] },
    { lastMapping: { replacement: { group: { onDisk: 4000, shown: 4000 }, owner: withOwner.owner } } },
  ],
  [
    "mapped, with its sweep owed",
    { ...through(mapped), want: other, start: ofGroup, mark: sweepOwed },
    walk("sweep-unfinished", { headStartMs: 0, mapping: mapped, lastMapping: undefined }),
  ],
  [
    "mapped, with its sweep owed and idmap turned off",
    { ...through(mapped), want: other, mark: sweepOwed },
    walk("no-head-start"),
  ],
  [
    "last mapped, and published for the group on disk",
    { start: ofGroup, lastMapping: mapped },
    walk("other-group-served", {
      headStartMs: 0,
      passes: [{ pods: { areRunning: true } }],
      lastMapping: { replacement: undefined },
    }),
  ],
  [
    "last mapped, and published for the group on disk under Always",
    { start: { ...ofGroup, ...headStart }, want: always, lastMapping: mapped },
    { passes: [{ pods: { areRunning: false } }] },
  ],
  [
    "last mapped, and published for the group on disk with a sweep owed",
    { start: ofGroup, lastMapping: mapped, mark: sweepOwed },
    { passes: [{ pods: { areRunning: true } }] },
  ],
  ["last mapped, and staged for the group on disk", { ...staged, want: {}, lastMapping: mapped }, skip],
  [
    "last mapped, and published again for the group on disk",
    { occasion: "republish", lastMapping: mapped },
    skip,
  ],
  ["whose mapping this pod cannot share", { ...ending, others: [peer] }, { action: "wait" }],
  [
    "whose mapping a pod with no group cannot share",
    { ...ending, want: noGroup, others: [peer] },
    { action: "wait" },
  ],
  [
    "whose mapping a read-only pod cannot share",
    { ...ending, want: noGroup, mount: { isReadOnly: true }, others: [peer] },
    skip,
  ],
  [
    "whose other pod turns out to have no mapping",
    { ...ending, others: [{ ...peer, isUnmapped: true }] },
    walk("user-namespace"),
  ],
];

const endings: Row[] = [
  [
    "whose mapping was going, for a pod with no group",
    { ...ending, ...halfRegrouped, want: noGroup, start: ofGroup },
    { passes: [regroups] },
  ],
  [
    "whose mapping goes, for the same group",
    ending,
    walk("user-namespace", { passes: [regroups], lastMapping: { replacement: undefined, when: "last" } }),
  ],
  [
    "whose mapping goes, for a pod with no group",
    { ...ending, want: noGroup },
    walk("root-differs", { passes: [regroups] }),
  ],
  [
    "whose mapping goes, at the stage for a pod with no group",
    { ...ending, occasion: "stage", want: noGroup },
    { ...skip, decisions: { ownership: undefined } },
  ],
  [
    "last mapped, and published again for a pod with no group",
    { occasion: "republish", want: noGroup, lastMapping: mapped },
    skip,
  ],
  [
    "whose mapping goes, for another group",
    { ...ending, want: { group: 4000 } },
    { passes: [{ modes: "kubelet" }], lastMapping: { when: "first" } },
  ],
  ["whose mapping goes, under Always", { ...ending, want: { ...other, ...always } }, widens],
  ["whose mapping goes, for a request", { ...ending, occasion: "request" }, widens],
  ["whose mapping goes, and whose root lacks bits", { ...ending, root: { mode: 0o755 } }, widens],
  ["whose mapping goes, after an interrupted walk", { ...ending, mark: "v3:ownership,group" }, widens],
  ["whose mapping goes, for another owner", { ...ending, want: { ...other, owner: 1000 } }, widens],
  [
    "whose mapping was going when the walk was interrupted",
    { ...ending, ...halfRegrouped },
    { passes: [regroups] },
  ],
  ...[
    ["a sweep", { mark: sweepOwed }],
    ["a sweep that failed", { mark: "v3:ownership,group@7;users=1001;group=2000" }],
    [
      "an interrupted end of it",
      { ...halfRegrouped, mark: "v3:ownership,group@7;users=1001;group=3000;unsettled" },
    ],
  ].map(
    ([what, situation]): Row => [
      `whose mapping goes after ${what}`,
      { ...ending, ...situation },
      {
        passes: [{ group: 2000, modes: "kubelet", pods: { since: 7 } }, regroups],
        during: "v3:ownership,group@7;users=1001;group=3000;unsettled",
      },
    ],
  ),
  [
    "whose mapping of owners goes",
    { ...ending, lastMapping: withOwner },
    {
      passes: [{ ...regroups, ...swapsOwner }],
      rootOrder: swapsOwner,
      during: "v3:ownership,group;group=3000;owner=1000;unsettled",
    },
  ],
  [
    "whose mapping of owners goes, beside another pod",
    { ...ending, lastMapping: withOwner, others: [{ ...neighbour, isUnmapped: true }] },
    { passes: [{ owner: undefined }] },
  ],
  [
    "whose mapping of owners goes, with a sweep owed",
    { ...ending, lastMapping: withOwner, mark: sweepOwed.replace("1001", "1000") },
    { passes: [{ pods: { users: [999, 1000] } }, swapsOwner] },
  ],
  ...[
    ["its user", {}, { ...swapsOwner, modes: "kubelet" }],
    ["a pod that names no user", { pod: { users: undefined } }, swapsOwner],
    ["another user", { pod: { users: [1002] } }, { owner: undefined }],
    ["its user, beside another pod", { others: [neighbour] }, { owner: undefined }],
    ["its user, under owner: pod", { want: { owner: 0 } }, { replacesOwner: undefined }],
  ].map(
    ([whom, situation, pass]): Row => [
      `last mapped for an owner, and published with idmap off and the group on disk for ${whom}`,
      { lastMapping: withOwner, ...situation },
      { passes: [pass] },
    ],
  ),
  [
    "of another user, that cannot be mapped",
    { want: other, start: { ...ofBoth, inUserNamespace: true }, usualOwner: 999 },
    { passes: [{ ...swapsOwner, modes: "take-over" }] },
  ],
  [
    "of another user, that cannot be mapped beside another pod",
    { want: other, start: { ...ofBoth, inUserNamespace: true }, usualOwner: 999, others: [neighbour] },
    { passes: [{ owner: undefined }] },
  ],
  [
    "of another user, that cannot be mapped under owner: pod",
    { want: { ...other, owner: 1000 }, start: { ...ofBoth, inUserNamespace: true }, root: { uid: 999 } },
    { passes: [{ owner: 1000, replacesOwner: undefined }] },
  ],
];

export const viewRows: Row[] = [...making, ...owners, ...keeping, ...endings];
