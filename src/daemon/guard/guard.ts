// The guard undoes what a dead or hung daemon would do to its node. It reads no volume and asks the daemon nothing.
import { setTimeout as sleep } from "node:timers/promises";
import { lastLeaseMs, leaseMs } from "../../adapters/attach/driver-socket.ts";
import { LeaseWatch } from "../../adapters/attach/lease-watch.ts";
import { AttachRecords } from "../../adapters/attach/records.ts";
import type { CsiSettings } from "../../platform/config/csi.ts";
import { ServiceManager } from "../../platform/host/systemd.ts";
import { messageOf } from "../../platform/util/errors.ts";
import { PulseWatch } from "./pulse.ts";

const checkMs = 250;
const lastCheckMs = 25;
/** A little longer than a daemon waits, which can give the true cause. */
const taintMs = 130_000;

/** The keys of the config that the guard reads. */
export type Guarded = CsiSettings & { kubeletDir: string; socket: string };

/** The daemon's format, without the megabytes of its logger. */
function log(level: "info" | "warn" | "error", fields: object, msg: string): void {
  console.error(JSON.stringify({ level, time: new Date(), ...fields, msg }));
}

/** A daemon that never starts, or crashes again and again, would leave its node tainted. */
async function liftTaint(config: Guarded): Promise<void> {
  const taint = config.kubernetes?.startupTaint;
  if (!taint || config.csi?.some(({ onFailure }) => onFailure === "fail")) return;
  const [{ connectCluster }, { StartupTaint }, { createLog }] = await Promise.all([
    import("../../platform/kubernetes/cluster.ts"),
    import("../startup-taint.ts"),
    import("../log.ts"),
  ]);
  const logger = createLog({ logLevel: "info" });
  const cluster = connectCluster(config, logger);
  const obstacles = async () => [{ cause: "the daemon is dead or hung" }];
  new StartupTaint({ cluster, log: logger }, obstacles, 0).lift(taint);
}

/** Runs until `stop` aborts. It then hands back the sockets of a daemon that is silent or is stopping too. */
export async function guard(config: Guarded, stop: AbortSignal): Promise<void> {
  const { kubeletDir } = config;
  const pulse = new PulseWatch(config.socket, leaseMs / checkMs);
  const records = new AttachRecords(kubeletDir);
  const failures = new Map<string, string>();
  function failed(endpoint: string, error: unknown, message: string): void {
    const cause = messageOf(error);
    if (failures.get(endpoint) !== cause) log("error", { endpoint, cause }, message);
    failures.set(endpoint, cause);
  }
  const watch = new LeaseWatch(records, "guard", {
    handedBack(endpoint) {
      failures.delete(endpoint);
      log("warn", { endpoint }, "the daemon is silent or stopping; kubelet now reaches the driver directly");
    },
    failed: (endpoint, error) => failed(endpoint, error, "cannot hand a socket back"),
  });
  const systemd = new ServiceManager({ warn: (fields, msg) => log("warn", fields, msg) });

  watch.check();
  systemd.ready();
  log("info", { kubeletDir }, "ready");
  setTimeout(() => void liftTaint(config), taintMs).unref();
  while (!stop.aborted) {
    await sleep(checkMs, undefined, { signal: stop }).catch(() => {});
    watch.check();
    try {
      const pid = pulse.check();
      if (pid) log("warn", { pid }, "killed a frozen daemon, which could block the container runtime");
    } catch (error) {
      failed(config.socket, error, "cannot end a frozen daemon");
    }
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
