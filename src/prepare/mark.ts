// The durable note that a tree is unfinished, which keeps a matching root from being trusted.
import { engine } from "../native/engine.ts";
import type { Root } from "../tree/root.ts";
import { errnoOf } from "../util/errors.ts";
import {
  formatState,
  type MarkPart,
  type MarkState,
  type MarkStatus,
  markStatuses,
  parseState,
  withStatus,
} from "./mark-format.ts";
import { defaultStateDir, readRecord, removeRecord, writeRecord } from "./mark-record.ts";

const meansNoMark = new Set([undefined, "ENODATA", "ENOTSUP", "EOPNOTSUPP", "EPERM", "EACCES"]);
const damaged = "";

export interface Unfinished {
  status: MarkStatus;
  since: number;
}

export class Mark {
  /** Where `set` put the mark. */
  place?: "xattr" | "state-dir";
  readonly #root: Root;
  readonly #above: MarkState[];
  #onRoot: MarkState;
  #onRecord: MarkState;

  constructor(
    root: Root,
    readonly stateDir: string,
    record: string | undefined,
    above: string[],
  ) {
    const { mark, markError } = root.facts;
    this.#root = root;
    this.#onRoot = parseState(meansNoMark.has(markError) ? mark : damaged);
    this.#onRecord = parseState(record);
    this.#above = above.map(parseState);
  }

  static async read(root: Root, stateDir: string = defaultStateDir()): Promise<Mark> {
    return new Mark(root, stateDir, await readRecord(stateDir, root), root.facts.marksAbove);
  }

  /** The worst that is known of these parts. A job on a directory above has left this tree just as unfinished. */
  unfinished(parts: readonly MarkPart[]): Unfinished | undefined {
    const states = [this.#onRoot, this.#onRecord, ...this.#above];
    const having = (status: MarkStatus): MarkState[] =>
      states.filter((state) => parts.some((part) => state.parts[part] === status));
    const status = markStatuses.find((candidate) => having(candidate).length > 0);
    return status && { status, since: Math.min(...having(status).map(({ since = 0 }) => since)) };
  }

  /** Durable on return. `since` counts only for `ownership`, which is the part that changes modes. */
  async set(parts: readonly MarkPart[], status: MarkStatus, since?: number): Promise<void> {
    const [root, onRoot, onRecord] = [this.#root, this.#onRoot, this.#onRecord];
    const isWorse = (part: MarkPart): boolean =>
      onRecord.parts[part] === "interrupted" || !onRoot.parts[part];
    const fromRecord = Object.entries(onRecord.parts).filter(
      ([part, had]) => had && isWorse(part as MarkPart),
    );
    const state: MarkState = {
      parts: { ...onRoot.parts, ...Object.fromEntries(fromRecord), ...withStatus(parts, status) },
      since: (parts.includes("ownership") ? since : undefined) ?? onRoot.since ?? onRecord.since,
    };
    const text = formatState(state);
    if (text === undefined) return;
    try {
      await engine().setMark(root.handle, text);
    } catch (error) {
      // Nothing else could be written either.
      if (errnoOf(error) === "EROFS") throw error;
      if (status === "leftovers") await engine().syncFilesystem(root.handle);
      await writeRecord(this.stateDir, root, text);
      this.#onRecord = state;
      this.place = "state-dir";
      return;
    }
    this.#onRoot = state;
    this.place = "xattr";
    // An older record must not outrank what the root now says.
    if (status !== "interrupted") await this.#removeFromRecord(parts);
  }

  async remove(parts: readonly MarkPart[]): Promise<void> {
    const left = without(this.#onRoot, parts);
    const text = formatState(left);
    // The filesystem's journal keeps this behind the walk's writes.
    if (text !== formatState(this.#onRoot)) {
      await (text ? engine().setMark(this.#root.handle, text) : engine().clearMark(this.#root.handle));
      this.#onRoot = left;
    }
    await this.#removeFromRecord(parts);
  }

  async #removeFromRecord(parts: readonly MarkPart[]): Promise<void> {
    const left = without(this.#onRecord, parts);
    const text = formatState(left);
    if (text === formatState(this.#onRecord)) return;
    // A record is on another filesystem, so nothing keeps it behind the walk's writes but a sync.
    await engine().syncFilesystem(this.#root.handle);
    await (text ? writeRecord(this.stateDir, this.#root, text) : removeRecord(this.stateDir, this.#root));
    this.#onRecord = left;
  }
}

const without = (state: MarkState, parts: readonly MarkPart[]): MarkState => ({
  ...state,
  parts: { ...state.parts, ...withStatus(parts, undefined) },
});
