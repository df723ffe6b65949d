import type { PodIdentity } from "../../platform/kubernetes/cluster.ts";
import { escapeName } from "../../platform/util/escape.ts";
import type { PluginContext } from "./context.ts";

export const subjectOf = ({ name, pod }: { name: string; pod: PodIdentity }): string =>
  pod.claim ? `The volume of claim ${escapeName(pod.claim)}` : `The volume ${escapeName(name)}`;

/** Tells the log and the pod's events. */
export function warn({ services }: PluginContext, pod: PodIdentity, reason: string, message: string): void {
  services.log.warn({ pod: escapeName(`${pod.namespace}/${pod.name}`), reason }, message);
  services.cluster.podEvents.post(pod, "Warning", reason, message);
}
