// What one entry gets, as `DesiredState` in native/ops/desired.h decides it.
import type { StateOrder } from "../../../src/platform/native/engine.ts";
import type { Entry } from "./disk.ts";

/** As the walked mount shows it. */
export type Ownership = Pick<Entry, "uid" | "gid" | "mode">;
type User = StateOrder["users"][number];

const isPrivate = ({ mode }: Ownership): boolean => (mode & 7) === 0;
const isAmong = (users: number[] | undefined, uid: number): boolean => !users?.length || users.includes(uid);

export const isKeptPrivate = ({ pods }: StateOrder, have: Ownership): boolean =>
  pods !== undefined && isAmong(pods.usersAhead, have.uid) && have.uid !== 0 && isPrivate(have);

function isPodsWork({ users, since, unseen }: StateOrder["pods"], entry: Entry, have: Ownership): boolean {
  const mayBeOnlyRelabelled =
    !users?.length && !isPrivate(have) && entry.bornAt <= since && entry.label !== undefined;
  return (
    (entry.bornAt > unseen?.from && entry.bornAt <= unseen.until) ||
    (isAmong(users, have.uid) && entry.changedAt > since && !mayBeOnlyRelabelled)
  );
}

const accessOf = ({ uid, groups }: User, entry: Ownership): number =>
  uid === 0 ? 7 : (entry.mode >> (uid === entry.uid ? 6 : groups.includes(entry.gid) ? 3 : 0)) & 7;

const countsAsUser = ({ users = [] }: StateOrder, owner: number): boolean =>
  users.some(({ uid }) => (uid === undefined ? owner !== 0 : uid === owner));

const newOwnerOf = ({ owner, replacesOwner }: StateOrder, { uid }: Ownership): number =>
  (replacesOwner ?? uid) === uid ? (owner ?? uid) : uid;

const isOwn = (order: StateOrder, have: Ownership): boolean =>
  newOwnerOf(order, have) !== 0 && countsAsUser(order, newOwnerOf(order, have));

function isNeeded(order: StateOrder, { isDirectory }: Entry, have: Ownership): boolean {
  const use = isDirectory ? 7 : have.uid === 0 && isPrivate(have) ? 4 : 6;
  const { users = [] } = order;
  return !isOwn(order, have) && (users.length === 0 || users.some((user) => use & ~accessOf(user, have)));
}

export function isShielded(order: StateOrder, entry: Entry, have: Ownership): boolean {
  const { modes, users = [], otherUsers = [] } = order;
  if (modes !== "needed" || !isPrivate(have) || isOwn(order, have)) return false;
  const mayBeOwner = ({ uid = have.uid }: User): boolean => uid === have.uid;
  if (have.uid === 0 && users.some(mayBeOwner)) return true;
  const mayRely = (user: User): boolean => mayBeOwner(user) || (user.uid === 0 && entry.isDirectory);
  return isNeeded(order, entry, have) && [...users, ...otherUsers].some(mayRely);
}

function ofRoot(order: StateOrder, { mode }: Ownership): StateOrder {
  if (order.modes === "needed") return (mode & 7) === 7 ? { ...order, users: [] } : order;
  const sparesSome = order.modes === "keep-private" || order.modes === "take-over";
  return { ...order, modes: sparesSome ? "kubelet" : order.modes, keptGroups: [] };
}

function bitsFor(order: StateOrder, { isDirectory }: Entry, have: Ownership): number {
  const { modes = "keep", pods } = order;
  if (
    modes === "keep" ||
    (pods?.areRunning && isKeptPrivate(order, have) && newOwnerOf(order, have) === have.uid)
  )
    return 0;
  if (modes === "kubelet-read-only") return isDirectory ? 0o2550 : 0o440;
  const bits = isDirectory ? 0o2770 : 0o660;
  if (!isPrivate(have) || !countsAsUser(order, newOwnerOf(order, have))) return bits;
  return modes === "keep-private" ? 0 : modes === "take-over" ? bits & 0o700 : bits;
}

export function wanted(given: StateOrder, entry: Entry, have: Ownership): Ownership {
  const order = entry.parent ? given : ofRoot(given, have);
  const { pods, group = have.gid, replacesGroup = have.gid, otherUsers = [] } = order;
  const uid = newOwnerOf(order, have);
  if (pods && isPodsWork(pods, entry, have)) return have;
  if (uid === have.uid && order.keptGroups?.includes(have.gid)) return have;
  const want =
    order.modes === "needed" && !isNeeded(order, entry, have)
      ? { ...have, uid }
      : {
          uid,
          gid: replacesGroup === have.gid ? group : have.gid,
          mode: have.mode | bitsFor(order, entry, have),
        };
  const harmsAnother = otherUsers.some((user) => accessOf(user, have) & ~accessOf(user, want));
  return harmsAnother || isShielded(order, entry, have) ? have : want;
}
