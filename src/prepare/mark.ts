// The durable note that a tree is unfinished, which keeps a matching root from being trusted. It belongs to the
// subtree, however that is reached, and lies in an xattr of the root or else in a record of the state directory.
import { engine } from "../native/engine.ts";
import { nfsTypes } from "../tree/nfs-place.ts";
import type { Root } from "../tree/root.ts";
import { errnoOf } from "../util/errors.ts";
import {
  damagedMark,
  formatState,
  type MarkPart,
  type MarkState,
  type MarkStatus,
  markStatuses,
  parseState,
  withStatus,
  worstOf,
} from "./mark-format.ts";
import { defaultStateDir, Records } from "./mark-record.ts";
import { type Ids, SharedMark } from "./mark-shared.ts";

const meansNoMark = new Set([undefined, "ENODATA", "ENOTSUP", "EOPNOTSUPP", "EPERM", "EACCES"]);

const stateOf = (text?: string, error?: string): MarkState =>
  parseState(meansNoMark.has(error) ? text : damagedMark);

export interface Unfinished {
  status: MarkStatus;
  since: number;
}

export class Mark {
  /** Where `set` put the mark. */
  place?: "xattr" | "state-dir";
  readonly #root: Root;
  readonly #records: Records;
  readonly #shared: SharedMark | undefined;
  readonly #above: MarkState[];
  #onRoot: MarkState;
  /** On NFS this takes in the shared mark, and both are written together. */
  #onRecord: MarkState;

  private constructor(
    root: Root,
    readonly stateDir: string,
    records: Records,
    ids: Ids,
  ) {
    const { mark, markError, sharedMark, sharedMarkError, marksAbove, isDirectory } = root.facts;
    this.#root = root;
    this.#records = records;
    this.#onRoot = stateOf(mark, markError);
    this.#onRecord = worstOf([...records.own.map(parseState), stateOf(sharedMark, sharedMarkError)]);
    this.#above = [...marksAbove, ...records.above].map(parseState);
    if (isDirectory && nfsTypes.includes(root.mount.fsType)) {
      this.#shared = new SharedMark(root, ids, records.own.length > 0);
    }
  }

  /** `ids` are those that the job sets. */
  static async read(root: Root, stateDir: string = defaultStateDir(), ids: Ids = {}): Promise<Mark> {
    return new Mark(root, stateDir, await Records.read(root, stateDir), ids);
  }

  /** What other nodes have done to the tree, or may have done unseen. */
  get warnings(): string[] {
    return [...(this.#shared?.warnings ?? [])];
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
    const root = this.#root;
    const known = worstOf([this.#onRoot, this.#onRecord]);
    const state: MarkState = {
      parts: { ...known.parts, ...withStatus(parts, status) },
      since: (parts.includes("ownership") ? since : undefined) ?? known.since,
    };
    const text = formatState(state);
    if (text === undefined) return;
    try {
      await engine().setMark(root.handle, text);
    } catch (error) {
      // Nothing else could be written either.
      if (errnoOf(error) === "EROFS") throw error;
      if (status === "leftovers") await engine().syncFilesystem(root.handle);
      await this.#record(state);
      this.place = "state-dir";
      return;
    }
    this.#onRoot = state;
    this.place = "xattr";
    // An older record must not outrank what the root now says.
    if (status !== "interrupted") await this.#removeFromRecord(parts);
  }

  /** For the moment before the root is changed, which would hide what a job on another node did to it. */
  async lookForConflicts(): Promise<void> {
    await this.#shared?.lookForConflicts().catch(() => {});
  }

  /** After a conflicting writer's work the parts become leftovers instead, so the next job mends IDs and widens nothing else. */
  async remove(parts: readonly MarkPart[]): Promise<void> {
    await this.#shared?.stopWatching();
    await this.lookForConflicts();
    if (this.#shared?.isContested) return this.set(parts, "leftovers", Date.now());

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
    if (formatState(left) === formatState(this.#onRecord)) return;
    // A record is on another filesystem, so nothing keeps it behind the walk's writes but a sync.
    await engine().syncFilesystem(this.#root.handle);
    await this.#record(left);
  }

  async #record(state: MarkState): Promise<void> {
    const text = formatState(state);
    await (text ? this.#records.write(text) : this.#records.remove());
    this.#onRecord = state;
    await this.#shared?.write(text);
  }
}

const without = (state: MarkState, parts: readonly MarkPart[]): MarkState => ({
  ...state,
  parts: { ...state.parts, ...withStatus(parts, undefined) },
});
