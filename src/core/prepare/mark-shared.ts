// On NFS, other nodes see neither this node's locks nor its records. From version 4.2 the root can hold xattrs
// of users, so it gets a copy of the mark, and a note of the IDs that its writer is setting.
//
// Nothing tells a dead writer from a slow one, so nobody waits. Each writer watches for signs of one that sets
// other IDs. Having seen any, it keeps the tree marked, and the next job mends what is mixed.
// Without xattrs the only sign is a root that has changed.
import { engine, type RootFacts } from "../../platform/native/engine.ts";
import type { Root } from "../../platform/tree/root.ts";
import { repeat, Serial } from "../../platform/util/async.ts";
import { messageOf } from "../../platform/util/errors.ts";

const watchSeconds = 2;

export interface Ids {
  group?: number;
  owner?: number;
}

const formatWriter = ({ owner, group }: Ids): string => `v1:${owner ?? ""}:${group ?? ""}`;

const differ = (one?: number, other?: number): boolean =>
  one !== undefined && other !== undefined && one !== other;

function conflictsWith(writer: string | undefined, ids: Ids): boolean {
  if (writer === undefined) return false;
  const match = /^v1:(\d*):(\d*)$/.exec(writer);
  const [owner, group] = [match?.[1], match?.[2]].map((id) => (id ? Number(id) : undefined));
  return !match || differ(owner, ids.owner) || differ(group, ids.group);
}

const warnings = {
  unshared:
    "this NFS mount cannot show other nodes a mark, so a job that is running or was interrupted on one of them" +
    " goes unseen; mount with version 4.2, or run `volready check`",
  tookOver:
    "a job for another group or owner was unfinished on another node; if it still runs, the tree may end mixed",
  contested:
    "another node set another group or owner at the same time, so the tree may be mixed; the next run will walk",
};

export class SharedMark {
  readonly warnings = new Set<string>();
  /** Whether a conflicting writer has been at work since the root was read. */
  isContested = false;
  readonly #root: Root;
  readonly #before: RootFacts;
  readonly #ids: Ids;
  readonly #turns = new Serial();
  /** What this job has put on the root. */
  #text: string | undefined;
  #stopWatching: (() => void) | undefined;

  /** `wasOurs`: this node has a record of the tree, so an unfinished job on it is no news. */
  constructor(
    root: Root,
    ids: Ids,
    readonly wasOurs: boolean,
  ) {
    this.#root = root;
    this.#before = root.facts;
    this.#ids = ids;
    const setsIds = ids.group !== undefined || ids.owner !== undefined;
    if (setsIds && !this.#canShare) this.warnings.add(warnings.unshared);
    this.#noteWriter(root.facts.sharedWriter);
  }

  get #canShare(): boolean {
    return [undefined, "ENODATA"].includes(this.#before.sharedMarkError);
  }

  /** No text removes the mark. A failure is only a warning, since this node's record holds. */
  async write(text: string | undefined): Promise<void> {
    if (!this.#canShare || (text ?? this.#text ?? this.#before.sharedMark) === undefined) return;
    await this.#turns.run(async () => {
      try {
        this.#noteWriter(await this.#put(text));
      } catch (error) {
        this.warnings.add(`other nodes will not see this job's mark: ${messageOf(error)}`);
      }
    });
    if (this.#text === undefined || this.#stopWatching) return;
    this.#stopWatching = repeat(
      watchSeconds,
      () => this.lookForConflicts(),
      () => {},
    );
    this.#root.beforeClose(() => this.stopWatching());
  }

  /** Puts the mark back if a conflicting writer has taken it. A server that fails here fails the job's own calls too. */
  lookForConflicts(): Promise<void> {
    return this.#turns.run(async () => {
      const now = await engine().inspectRoot(this.#root.handle);
      if (!this.#showsConflict(now)) return;
      this.isContested = true;
      this.warnings.delete(warnings.tookOver);
      this.warnings.add(warnings.contested);
      if (this.#text !== undefined) await this.#put(this.#text);
    });
  }

  stopWatching(): Promise<void> {
    this.#stopWatching?.();
    return this.#turns.idle();
  }

  #showsConflict({ uid, gid, sharedMark, sharedWriter }: RootFacts): boolean {
    const [before, ids] = [this.#before, this.#ids];
    const isMarkedByUs = this.#text !== undefined;
    if (conflictsWith(sharedWriter, ids) && (isMarkedByUs || sharedWriter !== before.sharedWriter))
      return true;
    // A job that finishes gives the root its IDs, and takes the mark away.
    const hasFinished = uid !== before.uid || gid !== before.gid || (isMarkedByUs && !sharedMark);
    return hasFinished && (differ(uid, ids.owner) || differ(gid, ids.group));
  }

  /** Returns the writer that it replaced. */
  async #put(text: string | undefined): Promise<string | undefined> {
    const writer = await engine().swapSharedWriter(this.#root.handle, text && formatWriter(this.#ids));
    await engine().setSharedMark(this.#root.handle, text);
    this.#text = text;
    return writer;
  }

  #noteWriter(writer: string | undefined): void {
    const isKnown = this.isContested || (this.wasOurs && writer === this.#before.sharedWriter);
    if (!isKnown && conflictsWith(writer, this.#ids)) this.warnings.add(warnings.tookOver);
  }
}
