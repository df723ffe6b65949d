// Who uses a volume on a pod's behalf.
import type { V1Volume } from "@kubernetes/client-node";
import { containersOf, mountsOf, type Pod } from "./pod-spec.ts";

/** One container that mounts the volume. */
export interface ContainerUser {
  name: string;
  /** Absent where only the container's image names the user. */
  uid?: number;
  /** The groups that it is known to have. Its image may add more. */
  groups: number[];
  /** It has no `runAsGroup`, and the runtime has not told its primary group. */
  lacksPrimaryGroup?: boolean;
  writes: boolean;
}

/** Plain data, so that it can be stored. */
export interface PodAccess {
  fsGroup?: number;
  containers: ContainerUser[];
  /** Those that its containers mount. A `subPathExpr` is given as ".", since it may lead anywhere. */
  subPaths: string[];
}

/** `volumes` are the entries of the pod's `volumes` that name the one volume. */
export function accessOf({ spec }: Pick<Pod, "spec">, volumes: V1Volume[]): PodAccess {
  const { fsGroup, runAsUser, runAsGroup, supplementalGroups = [] } = spec.securityContext ?? {};
  const writable = volumes.filter(({ persistentVolumeClaim }) => !persistentVolumeClaim?.readOnly);
  const mounting = containersOf(spec).filter((container) => mountsOf(container, volumes).length > 0);
  return {
    fsGroup,
    containers: mounting.map((container) => {
      const own = container.securityContext;
      const groups = [own?.runAsGroup ?? runAsGroup, fsGroup, ...supplementalGroups];
      return {
        name: container.name,
        uid: own?.runAsUser ?? runAsUser,
        groups: groups.filter((group) => group !== undefined),
        lacksPrimaryGroup: groups[0] === undefined,
        writes: mountsOf(container, writable).some(({ readOnly }) => !readOnly),
      };
    }),
    subPaths: mounting
      .flatMap((container) => mountsOf(container, volumes))
      .flatMap(({ subPath, subPathExpr }) => (subPathExpr ? "." : subPath || [])),
  };
}

/**
 * The users that can change a volume on the pod's behalf: the `runAsUser` of its containers. Undefined stands for
 * every user, since root can change any file, and a container that names no user may well be root.
 */
export function usersOf({ spec }: Pick<Pod, "spec">): number[] | undefined {
  const users = containersOf(spec).map(
    ({ securityContext }) => securityContext?.runAsUser ?? spec.securityContext?.runAsUser ?? 0,
  );
  return users.length === 0 || users.includes(0) ? undefined : [...new Set(users)].sort((a, b) => a - b);
}
