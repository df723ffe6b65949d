// A start on a tree whose mark shows unfinished work.
import {
  always,
  containers,
  headStart,
  leftoversListed,
  leftoversUnlisted,
  neighbour,
  noGroup,
  type Row,
  skip,
  stranger,
  sweepOwed,
  walk,
  withOwner,
} from "./table.ts";

const halfRegrouped = "v3:ownership,group;group=3000;unsettled";
const leftover = [["key", 0, 0, 256]];
const ofOwner = (owner) =>
  `v3:ownership=leftovers,group=leftovers,owner=leftovers;group=2000;owner=${owner};left=${JSON.stringify(leftover)}`;
const keepPrivate = { modes: "keep-private" };
const byWrongIds = {
  leftovers: undefined,
  modes: "keep-private",
  users: [{ uid: undefined }],
  keptGroups: [2000],
};

export const owedRows: Row[] = [
  [
    "with an interrupted walk",
    { mark: "v3:ownership,group", start: headStart },
    walk("interrupted", {
      passes: [{ group: 2000, pods: undefined }],
      during: "v3:ownership,group;group=2000",
      waitsForListing: false,
    }),
  ],
  [
    "with an interrupted walk, under Always",
    { mark: "v3:ownership,group", want: always },
    { during: "v3:ownership,group@1000;group=2000", staysDue: false },
  ],
  [
    "with a sweep owed behind pods of any user",
    { mark: "v3:ownership=sweep@7", lastMapping: withOwner, want: { group: 3000 } },
    { action: "walk" },
  ],
  ["with a mark of a later version", { mark: "v9:whatever" }, walk("interrupted")],
  [
    "below a directory whose sweep is owed",
    { above: sweepOwed },
    walk("no-head-start", { whyNotSkipped: "sweep-unfinished", passes: [{ pods: { since: 7 } }] }),
  ],
  [
    "whose walk kubelet has finished",
    { mark: "v3:ownership,group;group=2000;unsettled" },
    { ...skip, mark: "none" },
  ],
  [
    "whose walk kubelet has finished, on a root that is open to all",
    { mark: "v3:ownership,group;group=2000;unsettled", root: { mode: 0o2777 } },
    skip,
  ],
  ["whose walk kubelet has undone", { mark: halfRegrouped }, skip],
  [
    "whose walk a driver's chmod only seems to have undone",
    { mark: halfRegrouped, root: { mode: 0o2777 } },
    { whyNotSkipped: "leftovers", passes: [byWrongIds] },
  ],
  [
    "that kubelet has given to another group since",
    { mark: "v3:ownership=sweep,group=sweep@7;group=3000", root: { mode: 0o2777 } },
    skip,
  ],
  [
    "on NFS, whose walk kubelet has finished",
    { mark: "v3:ownership,group;group=2000;unsettled", mount: { storage: "nfs" } },
    skip,
  ],
  [
    "on NFS, which another node has given another group",
    { mark: halfRegrouped, mount: { storage: "nfs" } },
    walk("interrupted"),
  ],
  ["on NFS, with a sweep owed", { mark: sweepOwed, mount: { storage: "nfs" } }, { action: "walk" }],
  [
    "of which kubelet has finished all but the owner",
    {
      mark: "v3:ownership,group,owner;group=2000;owner=1000;unsettled",
      root: { uid: 1000 },
      want: { owner: 1000 },
    },
    { passes: [{ owner: 1000, group: undefined, modes: undefined }] },
  ],
  [
    "of which kubelet has finished all but the owner, under Always behind a running pod",
    { occasion: "republish", mark: "v3:owner", root: { uid: 1000 }, want: { owner: 1000, ...always } },
    { passes: [{ owner: 1000, group: 2000 }] },
  ],
  [
    "with a sweep owed",
    { mark: sweepOwed, others: [neighbour] },
    walk("no-head-start", {
      passes: [
        {
          users: undefined,
          pods: {
            since: 7,
            users: [1000, 1001],
            usersAhead: [1000],
            unseen: { from: 7, until: 1000 },
            areRunning: false,
          },
        },
      ],
      during: "v3:ownership=sweep,group=sweep@7;users=1000,1001;group=2000",
    }),
  ],
  ["with a sweep owed, and no other pod", { mark: sweepOwed }, { passes: [{ users: undefined }] }],
  [
    "with a sweep owed from a time that has not come",
    { mark: sweepOwed.replace("@7", "@7000") },
    { passes: [{ pods: { since: 1000 } }] },
  ],
  [
    "with a sweep owed behind a pod that runs",
    { mark: sweepOwed, others: [{ ...neighbour, isAhead: true }] },
    { passes: [{ pods: { usersAhead: [1000, 1001], areRunning: true } }] },
  ],
  [
    "with a sweep owed, perhaps behind a stranger",
    { mark: sweepOwed, others: [stranger] },
    { passes: [{ pods: { usersAhead: undefined, areRunning: true } }] },
  ],
  [
    "with a sweep owed for a pod that has gone, under keep-private",
    { mark: sweepOwed, want: keepPrivate, pod: containers({ uid: 1000 }) },
    { passes: [{ users: [{ uid: 1001, groups: [] }] }] },
  ],
  [
    "with a sweep owed beside another pod, under keep-private",
    {
      mark: sweepOwed,
      want: keepPrivate,
      pod: containers({ uid: 1000 }),
      others: [{ ...neighbour, isAhead: true }],
    },
    { passes: [{ users: [{ uid: 1000 }] }] },
  ],
  [
    "with a sweep owed, for a pod that sets no group",
    { mark: sweepOwed, want: noGroup },
    { ...skip, mark: "v3:ownership=sweep,group=sweep@7;users=1000,1001;group=2000" },
  ],
  [
    "with a sweep owed that names the pod's user",
    { mark: sweepOwed, want: noGroup, pod: { users: [1001] } },
    { ...skip, mark: undefined },
  ],
  [
    "with a sweep owed, mounted read-only",
    { mark: sweepOwed, want: noGroup, mount: { isReadOnly: true } },
    { ...skip, mark: undefined },
  ],
  ["with a sweep owed, at the stage", { mark: sweepOwed, occasion: "stage" }, { ...skip, mark: undefined }],
  [
    "with an owner's sweep owed, for a pod that sets only the group",
    { mark: "v3:ownership=sweep,group=sweep,owner=sweep@7;group=2000", root: { uid: 1001 } },
    { passes: [{ owner: 1001 }], parts: ["ownership", "group", "owner"] },
  ],
  [
    "with an owner's sweep owed, for a pod that sets no group",
    { mark: "v3:ownership=sweep,group=sweep,owner=sweep@7;group=2000", want: noGroup },
    skip,
  ],
  [
    "with an owner's sweep owed, for a request of the group",
    { mark: "v3:ownership=sweep,group=sweep,owner=sweep@7;group=2000", occasion: "request" },
    { passes: [{ owner: undefined }] },
  ],
  [
    "whose walk for another owner was interrupted",
    { mark: "v3:ownership,group,owner@7;owner=1001", root: { uid: 1000 }, want: { owner: 1000 } },
    { passes: [{ owner: 1000, pods: undefined }] },
  ],
  [
    "whose walk for the root's owner was interrupted at its very end",
    { mark: "v3:ownership,group,owner@7;owner=1001", root: { uid: 1001 } },
    { passes: [{ owner: undefined, pods: { since: 7 } }] },
  ],

  [
    "with listed leftovers",
    { mark: leftoversListed, start: headStart },
    walk("leftovers", {
      headStartMs: 2000,
      passes: [{ leftovers: leftover, modes: "kubelet" }],
      staysDue: false,
    }),
  ],
  [
    "with too many leftovers to list",
    { mark: leftoversUnlisted, start: headStart },
    walk("leftovers", { passes: [byWrongIds] }),
  ],
  [
    "with too many leftovers to list, under keep",
    { mark: leftoversUnlisted, want: { modes: "keep" } },
    { passes: [{ modes: "keep" }] },
  ],
  [
    "with too many leftovers to list, for a request of the owner",
    { occasion: "request", mark: leftoversUnlisted, want: { ...noGroup, owner: 0 } },
    { passes: [{ owner: 0, keptGroups: [] }] },
  ],
  [
    "with leftovers of a group that the root never got",
    {
      mark: leftoversListed.replace("group=2000", "group=3000"),
      root: { mode: 0o755 },
      want: { modes: "keep" },
    },
    { passes: [{ leftovers: undefined }] },
  ],
  [
    "with leftovers of the root's owner",
    { mark: ofOwner(1001), root: { uid: 1001 } },
    { passes: [{ owner: 1001, leftovers: leftover }] },
  ],
  [
    "with leftovers of another owner",
    { mark: ofOwner(1001) },
    { passes: [{ ...byWrongIds, owner: undefined }] },
  ],
  [
    "with leftovers of the group, for a pod that sets the owner",
    { mark: leftoversListed, want: { owner: 0 } },
    { passes: [{ leftovers: leftover }] },
  ],
  [
    "with listed leftovers, which is also to be tagged",
    { occasion: "request", mark: leftoversListed, want: { project: { id: 8 } } },
    {
      passes: [
        { leftovers: leftover, projectId: undefined },
        { projectId: 8, group: undefined },
      ],
    },
  ],
];
