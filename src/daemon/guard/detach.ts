import { setTimeout as sleep } from "node:timers/promises";
import { gapMs, leaseMs } from "../../adapters/attach/driver-socket.ts";
import { LeaseWatch } from "../../adapters/attach/lease-watch.ts";
import { AttachRecords } from "../../adapters/attach/records.ts";
import { errnoOf, explanationOf, Refusal } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";

const checkMs = 250;
/** A daemon may hang just before it would have handed back. */
const patienceMs = gapMs + leaseMs + 5000;

/**
 * Resolves with the endpoints that were attached, once kubelet reaches each driver directly. A daemon that runs
 * sees the request and hands back; otherwise its leases run out here.
 */
export async function detach(kubeletDir: string): Promise<string[]> {
  const records = new AttachRecords(kubeletDir);
  const wereAttached = new Set<string>();
  try {
    // A running daemon may hand back before the first check below.
    for (const { socket } of records.all()) if (socket.isAttached) wereAttached.add(socket.endpoint);
    records.detachRequested = true;
  } catch (error) {
    throw new Refusal("invalid-request", `cannot write in ${quote(kubeletDir)} (${errnoOf(error)})`, {
      remedy: "run as root, and check kubeletDir",
    });
  }
  const watch = new LeaseWatch(records, "detach", {
    handedBack() {},
    failed(endpoint, error) {
      throw new Error(`cannot hand back ${quote(endpoint)}: ${explanationOf(error)}`);
    },
  });

  const deadline = performance.now() + patienceMs;
  for (let attached = watch.check(); attached.size > 0; attached = watch.check()) {
    for (const endpoint of attached.keys()) wereAttached.add(endpoint);
    if (performance.now() > deadline) {
      throw new Refusal("busy", `a daemon keeps ${[...attached.keys()].map(quote).join(", ")} attached`, {
        remedy: "it was restarted or reloaded meanwhile, so try again",
      });
    }
    await sleep(checkMs);
  }
  return [...wereAttached];
}
