// Where a tree's mark is kept: in an xattr of the root, or else in a record of the state directory. The mark
// belongs to the subtree, however that is reached.
import { engine } from "../../platform/native/engine.ts";
import { nfsTypes } from "../../platform/tree/nfs-place.ts";
import type { Root } from "../../platform/tree/root.ts";
import { errnoOf, explanationOf } from "../../platform/util/errors.ts";
import { quote } from "../../platform/util/escape.ts";
import { damagedMark, formatMark, type Mark, parseMark } from "./mark-format.ts";
import { Records } from "./mark-record.ts";
import { type Ids, SharedMark } from "./mark-shared.ts";

/** Neither the root nor the state directory could take the mark, although the tree is not read-only. */
export class NoPlaceForMark extends Error {
  constructor(stateDir: string, cause: unknown) {
    super(
      `neither the root nor the state directory ${quote(stateDir)} can hold the mark (${explanationOf(cause)})`,
      { cause },
    );
  }
}

const meansNoMark = new Set([undefined, "ENODATA", "ENOTSUP", "EOPNOTSUPP", "EPERM", "EACCES"]);

/** The addon gives an xattr as bytes. */
const textsOf = (bytes?: string, error?: string): string[] =>
  meansNoMark.has(error)
    ? bytes === undefined
      ? []
      : [Buffer.from(bytes, "latin1").toString()]
    : [damagedMark];

export class MarkStore {
  /** As they were when the store was read. */
  readonly own: Mark[];
  readonly above: Mark[];
  readonly shared: SharedMark | undefined;
  readonly #root: Root;
  readonly #records: Records;
  #isOnRoot: boolean;
  /** On NFS this takes in the copy for other nodes, and both are written together. */
  #isOnRecord: boolean;

  private constructor(root: Root, records: Records, ids: Ids) {
    const { mark, markError, sharedMark, sharedMarkError, marksAbove, isDirectory } = root.facts;
    const onRoot = textsOf(mark, markError);
    const onRecord = [...records.own, ...textsOf(sharedMark, sharedMarkError)];
    this.#root = root;
    this.#records = records;
    this.#isOnRoot = onRoot.length > 0;
    this.#isOnRecord = onRecord.length > 0;
    this.own = [...onRoot, ...onRecord].map(parseMark);
    this.above = [...marksAbove, ...records.above].map(parseMark);
    if (isDirectory && nfsTypes.includes(root.mount.fsType)) {
      this.shared = new SharedMark(root, ids, records.own.length > 0);
    }
  }

  /** `ids` are those that the job sets. */
  static async read(root: Root, stateDir: string, ids: Ids): Promise<MarkStore> {
    return new MarkStore(root, await Records.read(root, stateDir), ids);
  }

  /**
   * Replaces the mark, and says where it went. A new mark is durable on return. One that `followsWrites` claims
   * progress, so it must not reach the disk before those writes do.
   */
  async write(mark: Mark, followsWrites: boolean): Promise<"xattr" | "state-dir" | undefined> {
    const text = formatMark(mark);
    if (text === undefined) {
      await this.#clearRoot();
    } else if (!(await this.#setOnRoot(text))) {
      await this.#record(text, followsWrites);
      // An older mark on the root would outrank the record. If it stays, it only costs another walk.
      await this.#clearRoot().catch(() => {});
      return "state-dir";
    }
    if (followsWrites && this.#isOnRecord) await this.#record(undefined, true);
    return text === undefined ? undefined : "xattr";
  }

  /** The filesystem's journal keeps this behind the walk's writes. */
  async #setOnRoot(text: string): Promise<boolean> {
    try {
      await engine().setMark(this.#root.handle, text);
    } catch (error) {
      // Nothing else could be written either.
      if (errnoOf(error) === "EROFS") throw error;
      return false;
    }
    this.#isOnRoot = true;
    return true;
  }

  async #clearRoot(): Promise<void> {
    if (this.#isOnRoot) await engine().clearMark(this.#root.handle);
    this.#isOnRoot = false;
  }

  /** A record is on another filesystem, so only a sync keeps it behind the walk's writes. */
  async #record(text: string | undefined, followsWrites: boolean): Promise<void> {
    if (followsWrites) await engine().syncFilesystem(this.#root.handle);
    await (text === undefined ? this.#records.remove() : this.#records.write(text)).catch(
      (error: unknown) => {
        throw new NoPlaceForMark(this.#records.stateDir, error);
      },
    );
    this.#isOnRecord = text !== undefined;
    await this.shared?.write(text);
  }
}
