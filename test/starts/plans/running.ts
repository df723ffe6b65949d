// The pod runs already: kubelet asks for it again, its sweep is taken up, or kubelet has served it unseen.
import {
  always,
  headStart,
  leftoversListed,
  mapped,
  neighbour,
  type Row,
  skip,
  stranger,
  sweepOwed,
  through,
  walk,
} from "./table.ts";

const again = { occasion: "republish", pod: { since: 9 } };
const resumed = { occasion: "resume", pod: { since: 9, isAhead: true } };
const missed = { occasion: "missed", lastMapping: mapped };
const other = { group: 3000 };
const hostPath = { since: 9, kubeletNeverWalks: true };
const rule = (pods) => ({ passes: [{ pods }] });

export const runningRows: Row[] = [
  ["published again", again, skip],
  [
    "published again under Always",
    { ...again, want: always, others: [neighbour], lastMapping: mapped },
    walk("no-head-start", {
      ...rule({ since: 5, usersAhead: [1000], areRunning: true }),
      rootOrder: { group: 2000 },
      during: "v3:ownership=sweep,group=sweep@5;users=1000,1001;group=2000",
      ...{ lastMapping: undefined, waitsForListing: false, staysDue: false },
    }),
  ],
  [
    "published again for a pod whose start is not known",
    { ...again, pod: {}, want: always },
    rule({ since: undefined }),
  ],
  [
    "published again while another pod's sweep is owed",
    { ...again, mark: sweepOwed, others: [{ ...neighbour, isAhead: true }] },
    { headStartMs: 0, ...rule({ since: 7, usersAhead: [1001] }) },
  ],
  [
    "published again for a pod that is ahead beside another",
    { ...again, pod: resumed.pod, mark: sweepOwed, others: [{ ...neighbour, isAhead: true }] },
    rule({ usersAhead: [1000, 1001] }),
  ],
  ["published again, with leftovers", { ...again, mark: leftoversListed }, skip],
  [
    "published again under Always, with leftovers",
    { ...again, want: always, mark: leftoversListed, start: headStart },
    { staysDue: true, headStartMs: 2000 },
  ],
  [
    "published again after an interrupted change of group",
    { ...again, pod: hostPath, mark: "v3:ownership,group" },
    { staysDue: true, during: "v3:ownership,group@9;users=1000;group=2000" },
  ],
  [
    "published again after an interrupted walk that spares its pods",
    { ...again, mark: "v3:ownership,group@7" },
    { staysDue: false },
  ],
  [
    "published again after an interrupted change of group that took the setgid bit",
    { ...again, root: { mode: 0o775 }, mark: "v3:ownership,group;group=3000;unsettled" },
    { ...rule({ since: undefined }), staysDue: false, during: "v3:ownership,group;group=2000;unsettled" },
  ],
  [
    "published again after a driver has reset its mode",
    { ...again, root: { mode: 0o755 } },
    { during: "v3:ownership,group;group=2000;unsettled", rootOrder: { modes: "kubelet" } },
  ],
  [
    "published again after a driver has reset its mode, with a head start",
    { ...again, root: { mode: 0o755 }, start: headStart },
    { during: "v3:ownership=sweep,group=sweep@9;users=1000;group=2000", rootBits: 0o2020 },
  ],
  [
    "whose root the running pod has made private",
    { ...again, root: { uid: 1000, mode: 0o700 }, start: headStart },
    { rootOrder: { modes: undefined }, rootBits: 0 },
  ],
  [
    "whose root the running pod has made private, with no head start",
    { ...again, root: { uid: 1000, mode: 0o700 } },
    { during: "v3:ownership=sweep,group=sweep@9;users=1000;group=2000" },
  ],
  ...[
    ["that is the pod's and not private", { uid: 1000, mode: 0o755 }, [1000]],
    ["that is another user's and private", { uid: 1001, mode: 0o700 }, [1000]],
    ["that is root's and private", { uid: 0, mode: 0o700 }, undefined],
  ].map(
    ([which, root, users]): Row => [
      `published again, with a root ${which}`,
      { ...again, root, pod: { since: 9, users } },
      { rootOrder: { modes: "kubelet" } },
    ],
  ),
  [
    "of another group, under a running pod that kubelet gave its group",
    { ...again, want: other, others: [{ ...neighbour, group: 4000 }] },
    { ...rule({ since: undefined }), dropsSetgid: true, whyNotSkipped: "root-differs" },
  ],
  [
    "of another group, under a running pod that started without its group",
    { ...again, want: other, pod: { ...hostPath, users: undefined } },
    { ...rule({ since: 9 }), during: "v3:ownership,group" },
  ],
  [
    "whose root a running pod may have given another group",
    { ...again, want: other, pod: { users: undefined } },
    skip,
  ],
  [
    "whose root a hostPath pod owns, and has given another group",
    { ...again, want: other, root: { uid: 1000 }, pod: hostPath },
    skip,
  ],
  ...[
    ["another pod took it", { others: [neighbour] }],
    ["a stranger may have taken it", { others: [stranger] }],
    ["another pod has mapped it", { others: [{ ...neighbour, group: 4000, ownView: 4000 }] }],
    [
      "another pod took it from under its mapping",
      { ...through(mapped), root: { gid: 4000 }, others: [neighbour] },
    ],
  ].map(
    ([what, situation]): Row => [
      `published again after ${what}`,
      { ...again, want: other, ...situation },
      skip,
    ],
  ),
  [
    "published again through its mapping, beside a pod that sets no group",
    {
      ...again,
      ...through(mapped),
      root: { gid: 4000 },
      want: other,
      others: [{ ...neighbour, group: undefined }],
    },
    { action: "walk" },
  ],

  [
    "whose sweep is taken up",
    { ...resumed, mark: sweepOwed },
    walk("sweep-unfinished", {
      headStartMs: 0,
      ...rule({ since: 7, areRunning: true }),
      rootOrder: { group: undefined },
    }),
  ],
  [
    "whose leftovers are taken up",
    { ...resumed, mark: leftoversListed },
    { headStartMs: 0, ...rule({ since: undefined }) },
  ],
  [
    "whose leftovers stay on its mark while they are taken up",
    { ...resumed, mark: leftoversListed },
    { during: leftoversListed },
  ],
  ["whose sweep has ended meanwhile", { ...resumed, want: always }, skip],
  ["whose sweep has failed", { ...resumed, mark: "v3:ownership,group@7" }, skip],
  ["whose sweep was for a group that it no longer has", { ...resumed, want: other, mark: sweepOwed }, skip],

  ["that kubelet has given to the group on disk", missed, { ...skip, dropsLastMapping: true }],
  ...[
    ["for another group", { want: { group: 4000 } }],
    ["through the mapping", { ...through(mapped), want: other }],
    ["read-only", { mount: { isReadOnly: true } }],
    ["for the group of the last mapping", { lastMapping: { group: { onDisk: 2000, shown: 2000 } } }],
  ].map(
    ([how, situation]): Row => [
      `that kubelet has served ${how}`,
      { ...missed, ...situation },
      { ...skip, dropsLastMapping: undefined },
    ],
  ),
  [
    "that kubelet has served while a sweep is owed",
    { occasion: "missed", mark: sweepOwed },
    { ...skip, mark: "v3:ownership=sweep,group=sweep@7;users=1000,1001;group=2000" },
  ],
  [
    "that kubelet has served through a mapping that is on no record",
    {
      occasion: "missed",
      mark: sweepOwed,
      pod: { users: [1001] },
      root: { gid: 3000 },
      mount: { isMapped: true },
    },
    { ...skip, mark: undefined },
  ],
  [
    "that kubelet has finished through the last mapping",
    { ...through(mapped), view: undefined, want: other, mark: "v3:ownership,group;group=2000;unsettled" },
    { ...skip, mark: "none" },
  ],
];
