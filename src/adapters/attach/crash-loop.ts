// Each crash of an attached daemon fails kubelet's calls and the driver's probes for some seconds. So a daemon that
// follows several such crashes waits before it attaches, and kubelet reaches the driver directly meanwhile.
import { readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";

const version = 1;
const crashesTolerated = 2;
/** The longest outlasts kubelet's longest pause between two tries, so that each pod gets one try without volready. */
const waitSeconds = { least: 5, most: 160 };
/** A daemon that has got this far is in no crash loop. */
const proof = { seconds: 300, publishes: 50 };

/** The count is a safeguard, so a file that cannot be read or written counts as no crash. */
export class CrashLoop {
  /** How many daemons in a row attached, and then ended without a proof of health or an orderly stop. */
  crashes: number;
  readonly #file: string;
  #attachAt = 0;
  #hasAttached = false;
  #publishes = 0;

  constructor(stateDir: string) {
    this.#file = join(stateDir, "crashes.json");
    this.crashes = readCount(this.#file);
    const excess = this.crashes - crashesTolerated;
    const seconds = Math.min(waitSeconds.least * 2 ** (excess - 1), waitSeconds.most);
    if (excess > 0) this.#attachAt = performance.now() + seconds * 1000;
  }

  get mayAttach(): boolean {
    return performance.now() >= this.#attachAt;
  }

  /** Counts this daemon as crashed, until it shows otherwise. */
  noteAttach(): void {
    if (this.#hasAttached) return;
    this.#hasAttached = true;
    setTimeout(() => this.clear(), proof.seconds * 1000).unref();
    try {
      writeFileSync(this.#file, `${JSON.stringify({ version, crashes: this.crashes + 1 })}\n`, {
        mode: 0o600,
      });
    } catch {
      // The state directory is full or read-only.
    }
  }

  notePublish(): void {
    if (++this.#publishes === proof.publishes) this.clear();
  }

  clear(): void {
    this.crashes = 0;
    this.#attachAt = 0;
    try {
      rmSync(this.#file, { force: true });
    } catch {
      // The state directory is read-only.
    }
  }
}

function readCount(file: string): number {
  try {
    const stored = JSON.parse(readFileSync(file, "utf8"));
    return stored.version === version && Number.isInteger(stored.crashes) ? stored.crashes : 0;
  } catch {
    return 0;
  }
}
