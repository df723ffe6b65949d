import type { Mount } from "./edges/kernel.ts";
import type { PodKind } from "./history.ts";

export interface Pod {
  /** Also its UID. */
  name: string;
  kind: PodKind;
  phase: "waiting" | "running" | "leaving";
  /** The label of its files, if SELinux is on. */
  label?: string;
  /** Its container's own copy of the volume's mount. */
  mount?: Mount;
  startedAt?: number;
}

/** How a pod came to start, as kubelet and the runtime saw it. */
export interface Start {
  /** `volready`: it offered to set the group, or was the runtime's plugin. `nobody`: a hostPath claim, without it. */
  by: "volready" | "kubelet" | "nobody";
  /** kubelet did walk the real tree. */
  hasWalked?: boolean;
}

/** The group that the volume is to get for the pod. */
export const groupOf = ({ fsGroup, readOnly }: PodKind): number | undefined =>
  readOnly ? undefined : fsGroup;

/** As the bits r, w and x, and 8 for the right to change the mode. */
export function accessOf({ user, fsGroup, otherGroup }: PodKind, { uid, gid, mode }): number {
  if (uid === user) return 8 | ((mode >> 6) & 7);
  return (gid === user || gid === (fsGroup ?? otherGroup) ? mode >> 3 : mode) & 7;
}

export function describe({
  user,
  namesUser,
  fsGroup,
  otherGroup,
  policy,
  readOnly,
  inUserNamespace,
  level,
}: PodKind): string {
  const group =
    fsGroup === undefined ? `no fsGroup, in group ${otherGroup}` : `fsGroup ${fsGroup}, ${policy}`;
  const traits = [readOnly && "read-only", inUserNamespace && "hostUsers: false", level];
  return [`user ${user}${namesUser ? "" : " (not named)"}`, group, ...traits].filter(Boolean).join(", ");
}
