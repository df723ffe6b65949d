// Pods arrive in bursts, with hours between them. V8 and malloc would keep a burst's memory all that time.
import type { Logger } from "pino";
import { trimHeap } from "../native/service.ts";

const checkMilliseconds = 3000;
const idleCpuShare = 0.03;
const worthwhileBytes = 8 * 1024 * 1024;

/** Gives memory back to the node whenever the daemon has grown and then fallen idle. */
export function shrinkWhenIdle(log: Logger): void {
  let settledBytes = process.memoryUsage.rss();
  let cpuBefore = process.cpuUsage();
  const check = async (): Promise<void> => {
    const { user, system } = process.cpuUsage(cpuBefore);
    cpuBefore = process.cpuUsage();
    if ((user + system) / 1000 > checkMilliseconds * idleCpuShare) return;
    if (process.memoryUsage.rss() < settledBytes + worthwhileBytes) return;
    await collectAllGarbage();
    trimHeap();
    settledBytes = process.memoryUsage.rss();
  };
  const onError = (error: unknown): void => log.debug({ err: error }, "cannot give memory back");
  setInterval(() => check().catch(onError), checkMilliseconds).unref();
}

/** Node's only public way to a collection that also shrinks the heap. The session is in-process, with no port. */
async function collectAllGarbage(): Promise<void> {
  const { Session } = await import("node:inspector/promises");
  const session = new Session();
  session.connect();
  try {
    await session.post("HeapProfiler.collectGarbage");
  } finally {
    // Disconnecting from within the answer's own callback deadlocks.
    setImmediate(() => session.disconnect());
  }
}
