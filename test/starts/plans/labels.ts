// Labels on the files, and the `context=` that spares them.
import {
  always,
  containers,
  headStart,
  label,
  leftoversListed,
  neighbour,
  noGroup,
  otherLabel,
  type Row,
  skip,
  sweepOwed,
  walk,
} from "./table.ts";

const labelled = { root: { label }, want: { label } };
const toRelabel = { root: { label: otherLabel }, want: { label } };
const onlyLabel = { ...noGroup, label };
const underContext = { mount: { context: label }, view: { context: label } };
const resumed = { ...labelled, occasion: "resume", pod: { since: 9, isAhead: true }, mark: "v3:label=sweep" };
const newLevel = { want: always, start: { ...headStart, getsNewLevel: true }, mount: { hasSeclabel: true } };
const noGroupWork = { passes: [{ group: undefined }] };

export const labelRows: Row[] = [
  ["with its label", labelled, { ...skip, decisions: { label: "root-matches" } }],
  [
    "with another label",
    { ...toRelabel, start: headStart },
    walk("root-differs", {
      decisions: { ownership: "root-matches", label: "walk" },
      passes: [{ label, group: undefined, pods: undefined }],
      parts: ["label"],
      during: "v3:label",
      groupAfter: undefined,
    }),
  ],
  ["with another label, on NFS", { ...toRelabel, mount: { storage: "nfs" } }, { marksFirst: true }],
  ["with another label, for a request", { ...toRelabel, occasion: "request" }, walk("root-differs")],
  [
    "with its label under Always, with a head start",
    { ...labelled, want: { ...onlyLabel, ...always }, start: headStart, others: [neighbour] },
    {
      headStartMs: 2000,
      passes: [{ label, pods: { users: [1000, 1001], areRunning: false } }],
      during: "v3:label=sweep",
      rootBits: 0,
    },
  ],
  [
    "with its label under Always, on NFS",
    { ...labelled, want: { label, ...always }, mount: { storage: "nfs" } },
    { marksFirst: false },
  ],
  [
    "with its label and another group",
    { ...labelled, want: { label, group: 3000 } },
    { passes: [{ group: 3000, label: undefined }], parts: ["ownership", "group"] },
  ],
  [
    "with another label and listed leftovers",
    { ...toRelabel, mark: leftoversListed },
    {
      passes: [
        { group: 2000, label: undefined },
        { label, group: undefined },
      ],
    },
  ],
  [
    "with another label under needed",
    { ...toRelabel, want: { label, group: 3000, modes: "needed" }, pod: containers({ uid: 1000 }) },
    { passes: [{ modes: "needed", label: undefined }, { label }] },
  ],
  ["with a label that is not asked for", { root: { label } }, skip],
  [
    "that takes no labels",
    { ...toRelabel, mount: { takesLabels: false } },
    { ...skip, decisions: { label: "unsupported" } },
  ],
  [
    "that takes no labels, under Always with a head start",
    { want: { label, ...always }, mount: { takesLabels: false }, start: headStart },
    { headStartMs: 2000 },
  ],
  [
    "for a super-privileged pod",
    { want: { label, superPrivileged: true } },
    { ...skip, decisions: { label: "super-privileged" } },
  ],
  ["with another label, published again", { ...toRelabel, occasion: "republish" }, skip],

  ["that the runtime will relabel", newLevel, walk("needs-relabel")],
  [
    "that the runtime has relabelled, published again",
    { ...newLevel, occasion: "republish" },
    { headStartMs: 2000 },
  ],
  ["that has no labels for the runtime to write", { ...newLevel, mount: {} }, { headStartMs: 2000 }],
  [
    "whose context the runtime leaves",
    { ...newLevel, mount: { hasSeclabel: true, context: label } },
    { headStartMs: 2000 },
  ],
  ["with labels, for a pod that names its level", { ...newLevel, start: headStart }, { headStartMs: 2000 }],

  [
    "whose label's sweep is taken up",
    resumed,
    { action: "walk", passes: [{ label, pods: { areRunning: true } }] },
  ],
  ["whose label's sweep is owed under another label", { ...resumed, root: { label: otherLabel } }, skip],
  ...[
    ["a later pod of another label", { label: otherLabel, since: 10 }, "skip"],
    ["a pod of another label that started with it", { label: otherLabel, since: 9 }, "skip"],
    ["a waiting pod of another label", { label: otherLabel, since: undefined }, "skip"],
    ["an earlier pod of another label", { label: otherLabel, since: 8 }, "walk"],
    ["a later pod of the same label", { label, since: 10 }, "walk"],
    ["a later pod with no label", { since: 10 }, "walk"],
  ].map(
    ([whom, other, action]): Row => [
      `whose label's sweep is owed beside ${whom}`,
      { ...resumed, others: [neighbour, { ...neighbour, ...other }] },
      { action },
    ],
  ),

  [
    "with a sweep owed, labelled for a pod with no group",
    { ...toRelabel, want: onlyLabel, mark: sweepOwed },
    {
      passes: [{ group: 2000, modes: "kubelet", label, pods: { since: 7 } }],
      during: "v3:ownership=sweep,group=sweep,label@7;users=1000,1001;group=2000",
    },
  ],
  [
    "with a sweep owed under keep-private, labelled for a pod with no group",
    {
      ...toRelabel,
      want: onlyLabel,
      mark: sweepOwed,
      start: { modes: "keep-private" },
      pod: containers({ uid: 1000 }),
      others: [
        { ...neighbour, isAhead: true, ...containers({ uid: 1001 }) },
        { ...neighbour, ...containers({ uid: 1002 }) },
        { ...neighbour, isAhead: true, group: undefined, ...containers({ uid: 1003 }) },
      ],
    },
    { passes: [{ users: [{ uid: 1001 }] }] },
  ],
  [
    "with a sweep owed and its label, for a pod with no group",
    { ...labelled, want: onlyLabel, mark: sweepOwed },
    skip,
  ],
  [
    "with a sweep owed and a label that is not asked for",
    { root: { label }, want: noGroup, mark: sweepOwed },
    skip,
  ],
  [
    "with a sweep owed, that takes no labels",
    { want: onlyLabel, mark: sweepOwed, mount: { takesLabels: false } },
    skip,
  ],
  [
    "with leftovers, labelled for a pod with no group",
    { ...toRelabel, want: onlyLabel, mark: leftoversListed },
    noGroupWork,
  ],
  [
    "with only an owner's sweep owed, labelled for a pod with no group",
    { ...toRelabel, want: onlyLabel, mark: "v3:owner=sweep@7" },
    noGroupWork,
  ],
  [
    "with a sweep owed under needed, labelled for a pod with no group",
    { ...toRelabel, want: onlyLabel, mark: sweepOwed, start: { modes: "needed" } },
    noGroupWork,
  ],

  [
    "staged for a level",
    { occasion: "stage", start: { context: label } },
    { action: "remount", context: label },
  ],
  [
    "staged for a level, where no context can be set",
    { occasion: "stage", start: { context: label }, mount: { takesContext: false } },
    skip,
  ],
  [
    "published again for a level",
    { occasion: "republish", start: { context: label, isOnlyTarget: true } },
    skip,
  ],
  [
    "under the pod's context",
    { ...underContext, want: { label }, start: { context: label } },
    { ...skip, decisions: { label: "context-mount" } },
  ],
  [
    "under another level's context",
    { ...underContext, occasion: "stage", start: { context: otherLabel } },
    { action: "remount", context: otherLabel },
  ],
  [
    "whose change of context was cut short",
    {
      mount: { context: label },
      view: { context: otherLabel, formerContext: label },
      occasion: "stage",
      start: { context: otherLabel },
    },
    { action: "remount", context: otherLabel },
  ],
  [
    "under a context, for a pod that any context serves",
    { ...underContext, occasion: "stage", start: { context: "any" } },
    skip,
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
  [
    "under the context that a request asks for",
    { occasion: "request", mount: { context: label }, want: { label } },
    skip,
  ],
  ["under a context, for a request of the group", { occasion: "request", mount: { context: label } }, skip],
  [
    "under another context than a request asks for",
    { occasion: "request", mount: { context: otherLabel }, want: { label } },
    { refusal: /mounted with context=.*ask for that label/ },
  ],
];
