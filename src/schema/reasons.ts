import type { WhyNotFaster } from "./results.ts";

/** Each completes "it went no faster because …". */
export const reasonWords: Record<WhyNotFaster, string> = {
  "policy-always": "the policy is Always",
  "root-differs": "the root had another group, owner, mode or label",
  interrupted: "an earlier walk was interrupted",
  leftovers: "some entries failed in an earlier walk",
  "sweep-unfinished": "a sweep was owed",
  "other-group-served": "the last pod had another group",
  tagging: "it needed a project ID",
  "no-head-start": "backgroundAfterSeconds is not set",
  "wrong-entries": "the walk met a wrong group, owner or label during its head start",
  "idmap-off": "the root had another group, and idmap is off",
  "idmap-unavailable": "the daemon may not map mounts",
  "user-namespace": "the pod has hostUsers: false",
  "id-zero": "group 0 is never swapped",
  "root-unprepared": "the root was not prepared for any group",
  "needs-owner": "it needed another owner",
  "needs-relabel": "it needed another label",
  "not-a-mount": "the target is no mount, or has mounts below it",
  "mapping-failed": "the mount could not be mapped",
};
