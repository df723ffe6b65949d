// What the pods of a claim can do with its entries as they are now, by the kernel's rules for owner, group and others.
import type { EntryClass } from "../../platform/native/peek.ts";
import { grouped } from "../../platform/util/format.ts";
import type { Claim, SurveyedVolume } from "./volume.ts";

/** Root is left out, since it can use any entry. Null stands for a user that is not known. */
export const usersOf = (pods: SurveyedVolume[]): (number | null)[] =>
  [...new Set(pods.flatMap(({ users = [null] }) => users))].filter((user) => user !== 0);

/** An unread pod is taken to have the group of the volume's root. */
const groupOf = ({ fsGroup, preparedFor }: SurveyedVolume) => (fsGroup === undefined ? preparedFor : fsGroup);

/** An owner can always change the mode. A user that is not known is taken for any owner but root. */
function canUse(
  pod: SurveyedVolume,
  user: number | null,
  { uid, gid, mode, isDirectory }: EntryClass,
): boolean {
  if (user === null ? uid !== 0 : uid === user) return true;
  const needed = isDirectory ? 0o7 : 0o6;
  const isInGroup = gid === groupOf(pod) || pod.otherGroups?.includes(gid);
  return ((isInGroup ? mode >> 3 : mode) & needed) === needed;
}

/** The entries that one of the pods cannot both read and write. */
export const closedEntries = ([{ classes = [] }]: Claim, pods: SurveyedVolume[]): EntryClass[] =>
  classes.filter((entries) => pods.some((pod) => usersOf([pod]).some((user) => !canUse(pod, user, entries))));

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
