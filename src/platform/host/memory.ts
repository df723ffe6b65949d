// Pods arrive in bursts, with hours between them. V8 shrinks its own heap once it is idle, but malloc would keep
// a burst's memory all that time.
import { trimHeap } from "../native/service.ts";

const checkMilliseconds = 3000;
const idleCpuShare = 0.03;

/** Gives malloc's free pages back to the node whenever the daemon is idle. */
export function shrinkWhenIdle(): void {
  let cpuBefore = process.cpuUsage();
  setInterval(() => {
    const { user, system } = process.cpuUsage(cpuBefore);
    cpuBefore = process.cpuUsage();
    if ((user + system) / 1000 < checkMilliseconds * idleCpuShare) trimHeap();
  }, checkMilliseconds).unref();
}
