// The durable note that a tree is unfinished, which keeps a matching root from being trusted.

import { engine } from "../native/engine.ts";
import type { Root } from "../tree/root.ts";
import { errnoOf } from "../util/errors.ts";
import { formatMark, type MarkPart, markParts, parseMark } from "./mark-format.ts";
import { defaultStateDir, readRecord, removeRecord, writeRecord } from "./mark-record.ts";

const meansNoMark = new Set([undefined, "ENODATA", "ENOTSUP", "EOPNOTSUPP", "EPERM", "EACCES"]);
const partsOf = (text?: string): MarkPart[] => (text === undefined ? [] : parseMark(text));

export class Mark {
  /** Where `add` put the mark. */
  place?: "xattr" | "state-dir";
  readonly #root: Root;
  #onRoot: MarkPart[];
  #onRecord: MarkPart[];

  private constructor(
    root: Root,
    readonly stateDir: string,
    onRoot: MarkPart[],
    onRecord: MarkPart[],
  ) {
    this.#root = root;
    this.#onRoot = onRoot;
    this.#onRecord = onRecord;
  }

  static async read(root: Root, stateDir: string = defaultStateDir()): Promise<Mark> {
    const { mark, markError } = root.facts;
    const onRoot = meansNoMark.has(markError) ? partsOf(mark) : [...markParts];
    return new Mark(root, stateDir, onRoot, partsOf(await readRecord(stateDir, root)));
  }

  /** An interrupted job on a directory above has left this tree just as unfinished. */
  coversAny(parts: readonly MarkPart[]): boolean {
    const marked = [...this.#onRoot, ...this.#onRecord, ...this.#root.facts.marksAbove.flatMap(parseMark)];
    return parts.some((part) => marked.includes(part));
  }

  async add(parts: readonly MarkPart[]): Promise<void> {
    const all = [...this.#onRoot, ...this.#onRecord, ...parts];
    try {
      await engine().setMark(this.#root.handle, formatMark(all));
      this.#onRoot = all;
      this.place = "xattr";
    } catch (error) {
      // Nothing else could be written either.
      if (errnoOf(error) === "EROFS") throw error;
      await writeRecord(this.stateDir, this.#root, formatMark(all));
      this.#onRecord = all;
      this.place = "state-dir";
    }
  }

  async remove(parts: readonly MarkPart[]): Promise<void> {
    const [root, stateDir] = [this.#root, this.stateDir];
    const leftOf = (marked: MarkPart[]): MarkPart[] => marked.filter((part) => !parts.includes(part));
    const [onRoot, onRecord] = [leftOf(this.#onRoot), leftOf(this.#onRecord)];
    // The filesystem's journal keeps this behind the walk's writes.
    if (onRoot.length < this.#onRoot.length) {
      await (onRoot.length > 0
        ? engine().setMark(root.handle, formatMark(onRoot))
        : engine().clearMark(root.handle));
    }
    // A record is on another filesystem, so nothing keeps it behind them but a sync.
    if (onRecord.length < this.#onRecord.length) {
      await engine().syncFilesystem(root.handle);
      await (onRecord.length > 0
        ? writeRecord(stateDir, root, formatMark(onRecord))
        : removeRecord(stateDir, root));
    }
  }
}
