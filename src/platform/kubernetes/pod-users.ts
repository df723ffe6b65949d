import type { Pod } from "./pod-spec.ts";

/**
 * The users that can change a volume on the pod's behalf: the `runAsUser` of its containers. Undefined stands for
 * every user, since root can change any file, and a container that names no user may well be root.
 */
export function usersOf({ spec }: Pick<Pod, "spec">): number[] | undefined {
  const users = [...(spec.initContainers ?? []), ...spec.containers].map(
    ({ securityContext }) => securityContext?.runAsUser ?? spec.securityContext?.runAsUser ?? 0,
  );
  return users.length === 0 || users.includes(0) ? undefined : [...new Set(users)].sort((a, b) => a - b);
}
