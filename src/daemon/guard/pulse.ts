// A container runtime writes to an NRI plugin with no deadline, under a lock that StopContainer takes. So once a
// large message has filled a frozen daemon's socket, nothing but its end frees the node, and kubelet cannot end it.
// A daemon that is a plugin therefore keeps touching a file beside its socket, and the guard kills one that stops.
import { existsSync, lstatSync, readFileSync, utimesSync, writeFileSync } from "node:fs";
import { remove } from "../../adapters/attach/driver-socket.ts";
import { repeat } from "../../platform/util/async.ts";
import { errnoOf } from "../../platform/util/errors.ts";

const pulseFileOf = (socket: string): string => `${socket}.pulse-v1`;

/** The PID and the start time, since a PID alone may be reused, or be of another namespace. */
function identityOf(pid: number): string {
  const afterName = readFileSync(`/proc/${pid}/stat`, "utf8").split(") ").at(-1);
  return `${pid} ${afterName?.split(" ")[19]}`;
}

/** Returns the function that ends the pulse. */
export function startPulse(socket: string, onError: (error: unknown) => void): () => void {
  const file = pulseFileOf(socket);
  async function beat(): Promise<void> {
    if (existsSync(file)) utimesSync(file, new Date(), new Date());
    else writeFileSync(file, identityOf(process.pid), { mode: 0o600, flag: "wx" });
  }
  remove(file);
  const stop = repeat(1, beat, onError, { firstAfterSeconds: 0 });
  return () => {
    stop();
    remove(file);
  };
}

export class PulseWatch {
  readonly #file: string;
  readonly #patience: number;
  #mtimeMs = 0;
  #missed = 0;

  /** `patience` counts checks and not time, so that a node that was paused as a whole loses no daemon. */
  constructor(socket: string, patience: number) {
    this.#patience = patience;
    this.#file = pulseFileOf(socket);
  }

  /** Call it several times a second. Returns the PID of the daemon, if it has just killed one. */
  check(): number | undefined {
    try {
      const { mtimeMs, uid } = lstatSync(this.#file);
      this.#missed = mtimeMs === this.#mtimeMs ? this.#missed + 1 : 0;
      this.#mtimeMs = mtimeMs;
      // Another user's file could name any process.
      if (this.#missed !== this.#patience || uid !== process.geteuid?.()) return undefined;
      const identity = readFileSync(this.#file, "utf8");
      const pid = Number.parseInt(identity, 10);
      return identity === identityOf(pid) && process.kill(pid, "SIGKILL") ? pid : undefined;
    } catch (error) {
      // No daemon is a plugin, or the one that was has ended.
      if (["ENOENT", "ESRCH"].includes(errnoOf(error) ?? "")) return undefined;
      throw error;
    }
  }
}
