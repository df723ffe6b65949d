// Lets a script see the daemon's calls of the addon, and make them fail or hang.
import { current } from "../edges/current.ts";
import { systemError } from "../edges/disk.ts";
import { loadAddon } from "../modules/addon.ts";
import { inWords, type Transcript } from "./transcript.ts";

/** Stands in for one call. `real` makes it after all. */
type Meddler = (real: () => unknown, ...args) => unknown;

const inNumbers = ({ group, owner }): string =>
  [group, owner].flatMap((swap) => (swap ? `${swap.onDisk}>${swap.shown}` : [])).join();

/** The calls that write, and their words. */
const writes: Record<string, (...args) => string> = {
  setMark: (_, text) => `mark ${text}`,
  clearMark: () => "clear the mark",
  setLastMapping: (_, text) => `last mapping ${text ?? "none"}`,
  dropSetgid: () => "take the root's setgid bit",
  addModeBits: (_, bits) =>
    bits ? `give the root the bits ${bits.toString(8)}` : "read the storage's clock",
  syncFilesystem: () => "sync",
  sampleOwners: () => "sample the owners",
  mapMount: ({ path }, mapping) => `map ${path} ${inNumbers(mapping)}`,
  mountAnew: ({ path, newContext, subPaths }) =>
    `mount ${path} anew, with context ${newContext ?? "none"}${subPaths.map((names) => ` and ${names.join("/")}`)}`,
};

function walkInWords(
  _,
  { task, group, owner, modes, label, projectId, only, pods, bestEffort, exclude },
): string {
  const rule = pods && {
    users: pods.users,
    since: pods.since,
    unseen: pods.unseen,
    running: pods.areRunning,
  };
  const order = { group, owner, modes, label, projectId, only: only?.map(String), pods: rule };
  const more = { exclude: exclude?.length ? exclude : undefined, strict: bestEffort === false || undefined };
  return `${task} ${inWords({ ...order, ...more })}`;
}

export class AddonTap {
  /** Absent while a history is played. */
  static active: AddonTap | undefined;
  readonly #transcript: Transcript;
  readonly #meddlers = new Map<string, Meddler>();

  constructor(transcript: Transcript) {
    this.#transcript = transcript;
  }

  call(name: string, real: () => unknown, args: unknown[]): unknown {
    const words = (/^(prepare|probe|check)(-|$)/.test(name) ? walkInWords : writes[name])?.(...args);
    if (words) this.#transcript.effect("disk", words);
    return this.#meddlers.has(name) ? this.#meddlers.get(name)(real, ...args) : real();
  }

  /** `name` is that of a function of the addon, or a walk's task. Only the calls `from` and `to` count, from 1. */
  meddle(name: string, meddler: Meddler, { from = 1, to = Number.POSITIVE_INFINITY } = {}): void {
    let count = 0;
    this.#meddlers.set(name, (real, ...args) =>
      ++count >= from && count <= to ? meddler(real, ...args) : real(),
    );
  }

  fail(name: string, code: string, calls?: { from?: number; to?: number }): void {
    const refuse = (): never => {
      this.#transcript.effect("disk", `${name} fails with ${code}`);
      throw systemError(code, name);
    };
    this.meddle(name, () => (name in loadAddon().walks ? refuse() : current.clock.call(refuse)), calls);
  }

  delay(name: string, seconds: number, calls?: { from?: number; to?: number }): void {
    this.meddle(name, (real) => current.clock.call(() => {}, seconds * 1000).then(real), calls);
  }

  /** Adds `more` to the report of each such walk. */
  report(task: string, more: object): void {
    const edited = (real) => {
      const walk = real();
      return { ...walk, report: walk.report.then((report) => ({ ...report, ...more })) };
    };
    this.meddle(task, edited);
  }

  /** Adds to what each look at the root finds. */
  facts(more: () => object): void {
    this.meddle("openRoot", async (real) => {
      const { handle, facts } = await real();
      return { handle, facts: { ...facts, ...more() } };
    });
    for (const name of ["inspectRoot", "lockRoot"])
      this.meddle(name, async (real) => ({ ...(await real()), ...more() }));
  }

  heal(): void {
    this.#meddlers.clear();
  }
}

const addon = loadAddon();
Object.defineProperty(addon, "absentPaths", {
  value: async (_, paths: string[]) => paths.map((path) => Buffer.from(path)),
  enumerable: true,
  writable: true,
});
for (const holder of [addon, addon.walks]) {
  for (const [name, real] of Object.entries(holder).filter(([, value]) => typeof value === "function"))
    holder[name] = (...args) =>
      AddonTap.active ? AddonTap.active.call(name, () => real(...args), args) : real(...args);
}
