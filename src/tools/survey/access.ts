// What the pods of a claim can do with its entries as they are now, by the kernel's rules for owner, group and others.
import type { EntryClass } from "../../platform/native/peek.ts";
import { grouped } from "../../platform/util/format.ts";
import type { Claim, SurveyedVolume } from "./volume.ts";

type User = NonNullable<SurveyedVolume["containers"]>[number];

/** An unread pod is taken to have the group of the volume's root, and one container of an unknown user. */
const groupOf = ({ fsGroup, preparedFor }: SurveyedVolume) => (fsGroup === undefined ? preparedFor : fsGroup);
export const containersOf = (pods: SurveyedVolume[]): User[] =>
  pods.flatMap(
    ({ containers, preparedFor }) => containers ?? { groups: [preparedFor ?? []].flat(), writes: true },
  );

/** An owner can always change the mode. A user that is not known is taken for any owner but root. */
function canUse(user: User, { uid, gid, mode, isDirectory }: EntryClass): boolean {
  if (user.uid === 0 || (user.uid === undefined ? uid !== 0 : uid === user.uid)) return true;
  const needed = 0o4 | (user.writes ? 0o2 : 0) | (isDirectory ? 0o1 : 0);
  return ((user.groups.includes(gid) ? mode >> 3 : mode) & needed) === needed;
}

/** The entries that one of the containers cannot use as its mount would allow. */
export const closedEntries = (claim: Claim, users: User[] = containersOf(claim)): EntryClass[] =>
  claim[0].classes?.filter((entries) => users.some((user) => !canUse(user, entries))) ?? [];

/** Of those, the ones that `modes: needed` opens. It leaves a private entry on which a program may rely. */
export function openedWhereNeeded(claim: Claim, writers: User[]): EntryClass[] {
  const readers = writers.map((user) => ({ ...user, writes: false }));
  return closedEntries(claim, writers).filter((entries) => {
    const { uid: owner, mode, isDirectory } = entries;
    if (mode & 0o7) return true;
    if (owner === 0 && !isDirectory && readers.every((user) => canUse(user, entries))) return false;
    return !writers.some(({ uid = owner }) => uid === owner || (uid === 0 && isDirectory));
  });
}

/** The entries below the root that do not have the pod's group. */
export const foreignEntries = ([volume]: Claim): EntryClass[] =>
  volume.classes?.slice(1).filter(({ gid }) => gid !== groupOf(volume)) ?? [];

/** PostgreSQL accepts only a 0700 or 0750 directory, and OpenSSH refuses a key that its group can read. */
export const privateEntries = ([{ classes = [] }]: Claim): EntryClass[] =>
  classes.slice(1).filter(({ mode, isDirectory }) => (mode & (isDirectory ? 0o027 : 0o077)) === 0);

/** As in `pgdata/ and 970 more`. It names the entry that is nearest to the root. */
export function named(classes: EntryClass[]): string {
  const [example] = classes.map(({ example }) => example).sort((a, b) => a.length - b.length);
  const others = classes.reduce((sum, { count }) => sum + count, -1);
  return `${example === "." ? "the root" : `"${example}"`}${others > 0 ? ` and ${grouped(others)} more` : ""}`;
}
