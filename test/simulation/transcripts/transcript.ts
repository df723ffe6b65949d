// Puts into words what the daemon is seen to do. Times are cut to whole seconds, so that one call more or less changes nothing.
import { inspect } from "node:util";
import { pathOf } from "../edges/disk.ts";
import { type Kernel, stateDir } from "../edges/kernel.ts";
import { stagingPath } from "../kubelet.ts";

/** Each kind of line can be left out, to keep a transcript short. */
export type Channel =
  "api" | "disk" | "driver" | "event" | "job" | "log" | "metric" | "record" | "volume" | "warning";

export const inWords = (value: object): string =>
  inspect(JSON.parse(JSON.stringify(value)), {
    breakLength: Number.POSITIVE_INFINITY,
    compact: true,
    depth: 9,
  })
    .replaceAll("'", "")
    .replace(/^{ | }$/g, "");

const shorthands: [RegExp | string, string | ((...match: string[]) => string)][] = [
  [/\/var\/lib\/kubelet\/pods\/(\w+)\/volumes\/kubernetes\.io~csi\/\w+\/mount/g, "$1's target"],
  [stagingPath, "the stage"],
  ["system_u:object_r:container_file_t:", "…"],
  [/{ onDisk: (\d+), shown: (\d+) }/g, "$1>$2"],
  [/, modes: kubelet(?!-)| for csi|, leftAlone: 0/g, ""],
  [/job-\d+/g, "ID"],
  [/(\d)\.\d+ s\b/g, "$1 s"],
  [/\b1[78]\d{11}\b/g, (time) => `${Math.floor((Number(time) - 1.8e12) / 1000)}s`],
];

export class Transcript {
  readonly #lines: string[] = [];
  readonly #channels: Channel[];

  constructor(channels: Channel[]) {
    this.#channels = channels;
  }

  get text(): string {
    return shorthands.reduce((text, [long, short]) => text.replaceAll(long, short), this.#lines.join("\n"));
  }

  /** What the script does. Returns the function that adds its outcome. */
  step(words: string): (outcome: string) => void {
    const count = this.#lines.push(words);
    return (outcome) => {
      if (this.#lines.length === count) this.#lines[count - 1] += ` → ${outcome}`;
      else this.#lines.push(`  ${words.split(" with ")[0]} → ${outcome}`);
    };
  }

  effect(channel: Channel, words: string): void {
    if (this.#channels.includes(channel)) this.#lines.push(`  ${channel}: ${words}`);
  }

  metric(name: string, { proxy: _, driver: __, ...labels }, value: number): void {
    const [, short] = /^volready_((?:csi|nri)_(?!call).*?|job_joins)(_total)?$/.exec(name) ?? [];
    const seconds = name.endsWith("_seconds") ? [`${Math.floor(value)} s`] : [];
    if (short && value > 0) this.effect("metric", [short, ...Object.values(labels), ...seconds].join(" "));
  }

  /** Stands in for the daemon's log. */
  get log() {
    const complain = (fields, message: string): void => {
      if (message === "job finished") this.#job(fields);
      else this.effect("log", `${message} {${Object.keys(JSON.parse(JSON.stringify(fields)))}}`);
    };
    const info = (fields, message: string) => message === "job finished" && this.#job(fields);
    return { trace() {}, debug() {}, info, warn: complain, error: complain };
  }

  #job({ path, outcome, strategy, whyNotSkipped, whyNotFaster, ownership, label, ...rest }): void {
    const { whyNotScanned, changed, mark, mapping, sweep, note, warnings, cause, caller } = rest;
    const partOf = (part) => part && (part.reason ?? part.action);
    const reasons = [...new Set([whyNotSkipped, whyNotFaster])].filter(Boolean);
    const course = [outcome, strategy !== outcome && strategy, reasons.length > 0 && `(${reasons})`];
    const facts = { ownership: partOf(ownership), label: partOf(label), changed: changed || undefined };
    const more = inWords({ ...facts, whyNotScanned, mark, mapping, sweep, note, warnings, cause }).replace(
      "{}",
      "",
    );
    this.effect("job", `${path} for ${caller?.door}: ${[...course, more].filter(Boolean).join(" ")}`);
  }

  volume(kernel: Kernel): void {
    const { entries, xattrs, limits } = kernel.volume;
    const tree = entries.map((entry) => {
      const { mode, uid, gid, label, projectId } = entry;
      return [pathOf(entry), mode.toString(8), `${uid}:${gid}`, label, projectId && "tagged"]
        .filter(Boolean)
        .join(" ");
    });
    const marks = Array.from(xattrs, ([name, text]) => `; ${name} ${text}`);
    const limit = Array.from(limits.values(), (bytes) => `; limit ${bytes}`);
    this.effect("volume", [tree.join(", "), ...marks, ...limit].join(""));
    if (kernel.handles.size > 0) this.effect("volume", `${kernel.handles.size} descriptors are open`);
  }

  record(kernel: Kernel): void {
    const viewOf = ({ view, hasOwnView, isRemounting }): string =>
      inWords({
        view: Object.keys(view ?? {}).length > 0 ? view : undefined,
        hasOwnView,
        isRemounting,
      }).replace(/^{}$/, "");
    const podIn = ({ id, state, capabilities, ...pod }): string =>
      [id, state.is, state.since === 0 && "from an unknown time", capabilities && "unanswered", viewOf(pod)]
        .filter(Boolean)
        .join(" ");
    const records = storedRecords(kernel).map(({ stage, pods }) =>
      [...(stage ? [`${stage.mountPoint} ${viewOf(stage)}`.trim()] : []), ...pods.map(podIn)].join("; "),
    );
    this.effect("record", records.join(" | ") || "none");
  }
}

export const storedRecords = ({ files }: Kernel) =>
  [...files].flatMap(([path, { text }]) =>
    path.startsWith(`${stateDir}/records/`) && path.endsWith(".json") ? JSON.parse(text) : [],
  );
