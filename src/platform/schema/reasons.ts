import type { PrepareResult, WhyNotFaster } from "./results.ts";

/** These say only that a setting is off, which is no cause. */
type UnusedSetting = "no-head-start" | "idmap-off";

/** Each is a clause that can follow "because". */
const reasonWords: Record<Exclude<WhyNotFaster, UnusedSetting>, string> = {
  "policy-always": "the policy is Always",
  "root-differs": "the root had another group, owner, mode or label",
  interrupted: "an earlier walk was interrupted",
  leftovers: "some entries could not be changed in an earlier walk",
  "sweep-unfinished": "an earlier sweep had not ended",
  "other-group-served": "the last pod had another group",
  tagging: "the volume needed a project ID",
  "wrong-entries": "the walk met a wrong group, owner or label during its head start",
  "idmap-unavailable": "the daemon may not map mounts",
  "user-namespace": "the pod has hostUsers: false",
  "id-zero": "the volume was new or the fsGroup is 0, and group 0 cannot be mapped",
  "root-unprepared": "the volume had not been prepared for any group",
  "needs-owner": "the volume needed another owner",
  "needs-relabel": "the volume needed another SELinux label",
  "not-a-mount": "the target is not a mount point, or has mounts below it",
  "not-staged":
    "a mapping is set where the driver stages a volume, and this one has no stage or other pods were using it",
  "named-acl": "the root has an ACL that names a user or a group",
  "mapping-failed": "the mount could not be mapped",
};

const wordsFor = (reason?: WhyNotFaster): string | undefined =>
  reason && (reasonWords as Partial<Record<WhyNotFaster, string>>)[reason];

/** Why there was work to do, as a clause. */
export const causeOf = ({ whyNotSkipped, whyNotFaster }: PrepareResult): string | undefined =>
  wordsFor(whyNotSkipped ?? whyNotFaster);

/** Why a faster way that is turned on was not taken, as a clause. It is left out where that cost under a second. */
export function obstacleOf({ whyNotSkipped, whyNotFaster, seconds }: PrepareResult): string | undefined {
  const words = whyNotSkipped && whyNotFaster !== whyNotSkipped && seconds > 1 && wordsFor(whyNotFaster);
  return words ? `not ${whyNotFaster === "wrong-entries" ? "swept" : "mapped"}, because ${words}` : undefined;
}
