// The guard opens no socket, reads no volume and asks the daemon nothing. It only watches leases.
import { setTimeout as sleep } from "node:timers/promises";
import { leaseMs } from "../attach/driver-socket.ts";
import { LeaseWatch } from "../attach/lease-watch.ts";
import { AttachRecords } from "../attach/records.ts";
import { ServiceManager } from "../host/systemd.ts";
import { messageOf } from "../util/errors.ts";

const checkMs = 500;

/** The daemon's format, without the megabytes of its logger. */
function log(level: "info" | "warn" | "error", fields: object, msg: string): void {
  console.error(JSON.stringify({ level, time: new Date(), ...fields, msg }));
}

/** Runs until `stop` aborts. Then it still sees a silent daemon's leases out, since nobody else may. */
export async function guard(kubeletDir: string, stop: AbortSignal): Promise<void> {
  const records = new AttachRecords(kubeletDir);
  const failures = new Map<string, string>();
  const watch = new LeaseWatch(records, "guard", {
    handedBack(endpoint) {
      failures.delete(endpoint);
      log("warn", { endpoint }, "the daemon is silent; kubelet now reaches the driver directly");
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
    await sleep(checkMs);
    watch.check();
  }

  systemd.stopping();
  const deadline = performance.now() + leaseMs + 10 * checkMs;
  const last = watch.check();
  const someAreSilent = () => [...watch.check()].some(([endpoint, lease]) => last.get(endpoint) === lease);
  while (someAreSilent() && performance.now() < deadline) await sleep(checkMs);
  records.removeIfEmpty();
  log("info", {}, "stopped");
}
