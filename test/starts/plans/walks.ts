// A start or a request on a tree that owes nothing.
import { always, containers, headStart, neighbour, noGroup, type Row, skip, walk } from "./table.ts";

const other = { group: 3000 };
const request = { occasion: "request" };
const nfs = { storage: "nfs" };
const hostPath = { kubeletNeverWalks: true };
const keepPrivate = (pod) => ({ want: { ...other, modes: "keep-private" }, pod });
const spares = (...uids) => ({ passes: [{ users: uids.map((uid) => ({ uid, groups: [] })) }] });

export const walkRows: Row[] = [
  [
    "whose root matches",
    {},
    { ...skip, decisions: { ownership: "root-matches", label: undefined }, mark: undefined, note: undefined },
  ],
  ["of which nothing is asked", { want: noGroup }, { ...skip, decisions: { ownership: undefined } }],
  ["of which nothing is asked, under Always", { want: { ...noGroup, ...always } }, skip],
  [
    "under Always, which keeps its setgid bit and spares what pods do after an interruption",
    { want: always },
    walk("no-head-start", {
      whyNotSkipped: "policy-always",
      decisions: { ownership: "walk" },
      passes: [{ group: 2000, modes: "kubelet", users: undefined, pods: undefined, label: undefined }],
      rootOrder: { group: 2000, modes: "kubelet" },
      parts: ["ownership", "group"],
      during: "v3:ownership=sweep,group=sweep@1000;group=2000",
      users: [1000],
      groupAfter: 2000,
      lastMapping: undefined,
      ...{
        dropsSetgid: false,
        marksFirst: false,
        isGroupFirst: false,
        staysDue: false,
        waitsForListing: true,
      },
    }),
  ],
  [
    "under Always, with a head start",
    { want: always, start: headStart, others: [neighbour] },
    walk("policy-always", {
      headStartMs: 2000,
      passes: [{ pods: { users: [1000, 1001], usersAhead: [1000], since: undefined, areRunning: false } }],
      during: "v3:ownership=sweep,group=sweep@1;users=1000,1001;group=2000",
    }),
  ],
  [
    "under Always, with a head start for a pod that cannot write",
    { want: always, start: headStart, pod: { users: [] } },
    { passes: [{ pods: undefined }] },
  ],
  [
    "under Always, for a request",
    { ...request, want: always },
    walk("policy-always", {
      during: "v3:ownership,group;group=2000",
      waitsForListing: false,
      mapping: undefined,
    }),
  ],
  [
    "whose driver has reset the root's mode",
    { root: { mode: 0o755 } },
    walk("no-head-start", {
      during: "v3:ownership,group;group=2000;unsettled",
      dropsSetgid: false,
      rootBits: 0,
    }),
  ],
  [
    "whose driver has reset the root's mode, with a head start",
    { root: { mode: 0o755 }, start: headStart },
    walk("root-differs", {
      headStartMs: 2000,
      rootBits: 0o2020,
      during: "v3:ownership=sweep,group=sweep@1;users=1000;group=2000",
    }),
  ],
  [
    "of another group",
    { want: other, start: headStart, others: [neighbour] },
    walk("idmap-off", {
      whyNotSkipped: "root-differs",
      during: "v3:ownership,group;group=3000;unsettled",
      users: [1000, 1001],
      ...{ dropsSetgid: true, marksFirst: false, probesGroup: false },
    }),
  ],
  [
    "of another owner, which kubelet still trusts",
    { want: { owner: 1000 } },
    walk("root-differs", {
      parts: ["ownership", "group", "owner"],
      during: "v3:ownership,group,owner@1000;owner=1000",
      dropsSetgid: false,
    }),
  ],
  [
    "of another owner, for a request",
    { ...request, want: { owner: 1000 } },
    { during: "v3:ownership,group,owner" },
  ],
  [
    "of which only the owner is asked",
    {
      ...request,
      want: { ...noGroup, owner: 1000, modes: "kubelet" },
      lastMapping: { group: { onDisk: 2000, shown: 3000 } },
    },
    {
      parts: ["ownership", "owner"],
      during: "v3:ownership,owner",
      dropsSetgid: false,
      groupAfter: undefined,
      lastMapping: undefined,
    },
  ],
  [
    "of another group under keep, whose root has the setgid bit",
    { want: { ...other, modes: "keep" } },
    { dropsSetgid: false, during: "v3:ownership,group;group=2000", groupAfter: 3000 },
  ],
  [
    "of another group and owner under keep",
    { want: { ...other, owner: 1000, modes: "keep" } },
    { during: "v3:ownership,group,owner" },
  ],
  [
    "of another group under keep, whose root lacks the setgid bit",
    { want: { ...other, modes: "keep" }, root: { mode: 0o755 } },
    { during: "v3:ownership,group;group=3000;unsettled" },
  ],
  [
    "under Always and keep, whose root lacks the setgid bit",
    { want: { ...always, modes: "keep" }, root: { mode: 0o755 } },
    { during: "v3:ownership=sweep,group=sweep@1000;group=2000" },
  ],
  [
    "that kubelet never walks",
    { want: other, pod: hostPath },
    {
      during: "v3:ownership,group",
      dropsSetgid: false,
      isGroupFirst: true,
      probesGroup: false,
      waitsForListing: false,
    },
  ],
  ["that kubelet never walks, on NFS", { want: other, pod: hostPath, mount: nfs }, { probesGroup: true }],
  [
    "that kubelet never walks, on NFS and under Always",
    { want: always, pod: hostPath, mount: nfs },
    { probesGroup: false, marksFirst: false },
  ],
  ["of another group, on NFS", { want: other, mount: nfs }, { marksFirst: true, probesGroup: false }],
  ["that lacks bits, on NFS", { root: { mode: 0o755 }, mount: nfs }, { marksFirst: true }],
  [
    "that lacks bits, on NFS, with a head start",
    { root: { mode: 0o755 }, mount: nfs, start: headStart },
    { marksFirst: false },
  ],
  ["that is a file on NFS", { want: other, root: { isDirectory: false }, mount: nfs }, { marksFirst: false }],
  ["of which only the root is asked", { ...request, want: { ...other, rootOnly: true } }, { passes: [] }],
  [
    "that is only to be tagged",
    { ...request, want: { ...noGroup, project: { id: 8, replaces: 7 } }, mount: nfs, root: { mode: 0o755 } },
    walk("tagging", {
      whyNotSkipped: "tagging",
      passes: [{ projectId: 8, replacesProjectId: 7, group: undefined, pods: undefined }],
      parts: [],
      during: "none",
      marksFirst: false,
    }),
  ],

  ["under keep-private", keepPrivate(containers({ uid: 1000 })), spares(1000)],
  [
    "under keep-private, with a container that only reads",
    keepPrivate(containers({ uid: 1000 }, { uid: 1001, writes: false })),
    spares(1000),
  ],
  [
    "under keep-private, where none writes",
    keepPrivate(containers({ uid: 1001, writes: false })),
    spares(1001),
  ],
  ["under keep-private, with an unknown user", keepPrivate(containers({ uid: 1000 }, {})), spares(undefined)],
  ["under keep-private, for root", keepPrivate(containers({ uid: 0 })), spares(0, undefined)],
  [
    "under keep-private, for root and another",
    keepPrivate(containers({ uid: 0 }, { uid: 1000 })),
    spares(0, 1000),
  ],
  ["under keep-private, for a request", { ...keepPrivate(), ...request }, spares(undefined)],
];
