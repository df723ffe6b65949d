// The guard opens no socket, reads no volume and asks the daemon nothing. It only watches leases.
import { setTimeout as sleep } from "node:timers/promises";
import { lastLeaseMs } from "../../adapters/attach/driver-socket.ts";
import { LeaseWatch } from "../../adapters/attach/lease-watch.ts";
import { AttachRecords } from "../../adapters/attach/records.ts";
import { ServiceManager } from "../../platform/host/systemd.ts";
import { messageOf } from "../../platform/util/errors.ts";

const checkMs = 250;
const lastCheckMs = 25;

/** The daemon's format, without the megabytes of its logger. */
function log(level: "info" | "warn" | "error", fields: object, msg: string): void {
  console.error(JSON.stringify({ level, time: new Date(), ...fields, msg }));
}

/** Runs until `stop` aborts. It then hands back the sockets of a daemon that is silent or is stopping too. */
export async function guard(kubeletDir: string, stop: AbortSignal): Promise<void> {
  const records = new AttachRecords(kubeletDir);
  const failures = new Map<string, string>();
  const watch = new LeaseWatch(records, "guard", {
    handedBack(endpoint) {
      failures.delete(endpoint);
      log("warn", { endpoint }, "the daemon is silent or stopping; kubelet now reaches the driver directly");
    },
    failed(endpoint, error) {
      const cause = messageOf(error);
      if (failures.get(endpoint) !== cause) log("error", { endpoint, cause }, "cannot hand a socket back");
      failures.set(endpoint, cause);
    },
  });
  const systemd = new ServiceManager({ warn: (fields, msg) => log("warn", fields, msg) });

  watch.check();
  systemd.ready();
  log("info", { kubeletDir }, "ready");
  while (!stop.aborted) {
    await sleep(checkMs, undefined, { signal: stop }).catch(() => {});
    watch.check();
  }

  systemd.stopping();
  watch.leaseMs = lastLeaseMs;
  // The daemon may get its own signal a moment later, so only a renewal after this shows that it stays.
  const settledAt = performance.now() + lastLeaseMs;
  let last = watch.check();
  while (last.size > 0 && performance.now() < settledAt + 2 * lastLeaseMs) {
    await sleep(lastCheckMs);
    const leases = [...watch.check()];
    const hasSettled = performance.now() > settledAt;
    last = new Map(leases.filter(([endpoint, lease]) => !hasSettled || last.get(endpoint) === lease));
  }
  records.removeIfEmpty();
  log("info", {}, "stopped");
}
